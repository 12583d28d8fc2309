"""The runtime on a real GPU."""

import gc
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest
from support import BACKEND, Project, assert_close, dense, graph, normal

from pipeline.files import cache_folder
from pipeline.runtime import (
    Buckets,
    Engine,
    EngineError,
    InputError,
    context_pool,
    cuda,
    execution_context,
    pinned,
    trt,
)
from pipeline.stages import runner

pytestmark = pytest.mark.gpu
WIDTH = 256
MODEL = f"""(float[batch, n, {WIDTH}] b, float[batch, n, {WIDTH}] a)
    => (float[batch, n, {WIDTH}] gap, float[batch] total) {{
    gap = Sub(b, a) total = ReduceMax<axes=[1, 2], keepdims=0>(a) }}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("engine"))
    dims = {"batch": {"opt": [1, 32], "max": 64}, "n": {"min": 1, "opt": [16, 128], "max": 160}}
    project.single("onnx", graph(MODEL), dims=dims)
    project.update("build")
    return project.engine_folder()


@pytest.fixture
def engine(folder):
    with warnings.catch_warnings(), Engine.load(folder) as loaded:
        warnings.filterwarnings("error", "Engine")
        yield loaded


def feed(batch=1, n=16, seed=0):
    return {"a": normal(batch, n, WIDTH, seed=seed), "b": normal(batch, n, WIDTH, seed=seed + 1000)}


def assert_right(outputs, given, to_host=np.asarray):
    assert np.array_equal(to_host(outputs["gap"]), given["b"] - given["a"])
    assert np.array_equal(to_host(outputs["total"]), given["a"].max(axis=(1, 2)))


def test_results_are_right_at_every_shape_and_stay_valid(engine):
    shapes = [(1, 16), (32, 128), (5, 7), (64, 160), (1, 1), (32, 16)] * 2 + [(32, 128)] * pinned.MOST_LENT
    feeds = [feed(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    results = [engine(given) for given in feeds]
    assert engine.graph_count == 3
    engine.close()
    gc.collect()
    for outputs, given in zip(results, feeds, strict=True):
        assert_right(outputs, given)
    with pytest.raises(EngineError, match="closed"):
        engine(feeds[0])


def test_a_view_keeps_its_result_alive(engine):
    first = feed(32, 128)
    row = engine(first)["gap"][3]
    for seed in range(1, 4):
        engine(feed(32, 128, seed))
    assert np.array_equal(row, (first["b"] - first["a"])[3])


@pytest.mark.parametrize("shape", [(1, 16), (32, 128)])
def test_non_contiguous_and_pinned_inputs(engine, shape):
    given = feed(*shape)
    assert_right(engine({"a": np.asfortranarray(given["a"]), "b": given["b"][::-1].copy()[::-1]}), given)
    buffers = engine.pinned_inputs(batch=shape[0], n=shape[1])
    assert cuda.is_pinned(buffers["a"].ctypes.data)
    for name, array in given.items():
        buffers[name][...] = array
    assert_right(engine(buffers), given)


def test_a_bad_call_leaves_the_engine_working(engine):
    with pytest.raises(InputError, match="batch 1 to 64"):
        engine(feed(65))
    assert_right(engine(feed(3)), feed(3))


def test_graphs_are_earned_and_bounded(folder):
    with Engine.load(folder, max_graphs=2) as engine:
        for n in (3, 4, 5, 6):
            given = feed(2, n)
            for _ in range(context_pool.REPLACE_AFTER + 2):
                outputs = engine(given)
            assert_right(outputs, given)
            assert 1 <= engine.graph_count <= 2
        for n in (3, 6, 4, 5, 3):
            assert_right(engine(feed(2, n, seed=n)), feed(2, n, seed=n))


def test_threads_get_their_own_results(engine):
    def work(seed):
        feeds = [feed(*shape, seed=seed) for shape in [(1, 16), (32, 128), (2, 9)] * 5]
        results = engine.map(feeds) if seed % 2 else map(engine, feeds)
        for outputs, given in zip(results, feeds, strict=True):
            assert_right(outputs, given)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_map_keeps_order_when_one_pinned_buffer_is_filled_again(engine):
    buffers, feeds = engine.pinned_inputs(batch=32, n=128), [feed(32, 128, seed) for seed in range(12)]

    def refilled():
        for given in feeds:
            for name, array in given.items():
                buffers[name][::-1] = array[::-1]
            yield buffers

    for outputs, given in zip(list(engine.map(refilled())), feeds, strict=True):
        assert_right(outputs, given)


def test_map_yields_the_batches_before_a_bad_one_and_can_be_abandoned(engine):
    results = engine.map([feed(1), feed(2), feed(99), feed(3)])
    assert [len(next(results)["total"]) for _ in range(2)] == [1, 2]
    with pytest.raises(InputError):
        next(results)
    abandoned = engine.map([feed(32, 128)] * 9)
    next(abandoned)
    abandoned.close()
    assert_right(engine(feed(4)), feed(4))


@pytest.mark.parametrize("shape", [(1, 16), (3, 5)])
def test_torch_tensors_are_ordered_on_the_callers_stream(engine, shape):
    torch = pytest.importorskip("torch")
    for seed, stream in enumerate([torch.cuda.Stream(), torch.cuda.current_stream(), torch.cuda.Stream()] * 2):
        given = feed(*shape, seed=seed)
        with torch.cuda.stream(stream):
            ready = {name: torch.from_numpy(array).cuda() for name, array in given.items()}
            late = {name: torch.zeros_like(tensor).mT.contiguous().mT for name, tensor in ready.items()}
            torch.cuda._sleep(50_000_000)  # the inputs are written long after the call has returned
            for name, tensor in late.items():
                tensor.copy_(ready[name])
            outputs = {name: tensor.clone() for name, tensor in engine(late).items()}
        assert_right(engine(feed(*shape, seed=99)), feed(*shape, seed=99))
        stream.synchronize()
        assert_right(outputs, given, lambda tensor: tensor.cpu().numpy())


def test_out_mixed_feeds_and_wrong_tensors(engine):
    torch = pytest.importorskip("torch")
    given, gap = feed(), torch.empty(1, 16, WIDTH, device="cuda")
    outputs = engine({"a": given["a"], "b": torch.from_numpy(given["b"]).cuda()}, out={"gap": gap})
    assert outputs["gap"] is gap
    assert_right(outputs, given, lambda tensor: tensor.cpu().numpy())
    with pytest.raises(InputError, match="is float16; the engine takes float32"):
        engine({"a": gap.half(), "b": gap})
    with pytest.raises(InputError, match=r"this call gives float32\[1, 16, 256\]"):
        engine(given, out={"gap": gap[:, :8]})


def test_cupy_arrays(engine):
    cupy = pytest.importorskip("cupy")
    given = feed(32, 128)
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(2):
            outputs = engine({name: cupy.asfortranarray(cupy.asarray(array)) for name, array in given.items()})
            assert_right(outputs, given, lambda array: array.get())


@pytest.mark.parametrize("protocol", [["__cuda_array_interface__"], ["__dlpack__", "__dlpack_device__"]])
def test_any_array_with_one_of_the_protocols(engine, protocol):
    torch = pytest.importorskip("torch")

    def bare(tensor):
        return type("Bare", (), {name: property(lambda _, n=name: getattr(tensor, n)) for name in protocol})()

    given = feed(2, 5)
    a, b = (torch.from_numpy(given[name]).cuda() for name in "ab")
    outputs = engine({"a": bare(a), "b": bare(b.mT.contiguous().mT)})
    assert_right(outputs, given, lambda array: array.numpy())
    assert_right(outputs, given, lambda array: torch.as_tensor(array, device="cuda").cpu().numpy())
    taken = {name: torch.from_dlpack(outputs.pop(name)) for name in list(outputs)}
    gc.collect()
    assert taken["gap"].is_cuda
    assert_right(taken, given, lambda tensor: tensor.cpu().numpy())


def test_pycuda_arrays_from_a_context_of_their_own(engine):
    driver, gpuarray = pytest.importorskip("pycuda.driver"), pytest.importorskip("pycuda.gpuarray")
    driver.init()
    context = driver.Device(0).make_context()
    try:
        given, gap = feed(), gpuarray.empty((1, 16, WIDTH), np.float32)
        outputs = engine({name: gpuarray.to_gpu(array) for name, array in given.items()}, out={"gap": gap})
        assert_right({"gap": gap.get(), "total": outputs["total"].numpy()}, given)
    finally:
        context.pop()


def test_buckets_pad_to_tuned_sizes_and_cut_the_outputs_back(engine):
    padded = Buckets(engine, "n", fill={"a": -99})
    for n in (1, 9, 16, 17, 100):
        assert_right(padded(feed(1, n)), feed(1, n))
    assert engine.graph_count == 2


def test_a_failed_capture_falls_back_and_says_so(folder, monkeypatch):
    real = cuda.Graph.__init__

    def spoiled(self, device, stream, enqueue):
        real(self, device, stream, lambda: (enqueue(), stream.synchronize()))  # CUDA forbids this while capturing

    monkeypatch.setattr(cuda.Graph, "__init__", spoiled)
    with Engine.load(folder) as engine:
        with pytest.warns(match="runs without CUDA graphs"):
            list(map(engine, [feed()] * 3))
        assert_right(engine(feed(seed=1)), feed(seed=1))
        assert engine.graph_count == 0


def test_outputs_allocated_on_demand(folder, monkeypatch):
    """RTX builds no output whose size depends on the data, so ordinary ones are sent down that path."""
    place = execution_context.ExecutionContext._place

    def on_demand(self, binding, shape):
        return place(self, binding, shape) if binding.name in "ab" else self._allocate_on_demand(binding)

    monkeypatch.setattr(execution_context.ExecutionContext, "_place", on_demand)
    with Engine.load(folder) as engine, pytest.warns(match="depends on the data"):
        for shape in ((1, 16), (2, 3), (9, 50)):
            assert_right(engine(feed(*shape)), feed(*shape))


def test_a_damaged_kernel_cache_is_rebuilt(folder, tmp_path, monkeypatch):
    if trt.load(Engine.load(folder).manifest.backend).name != "rtx":
        pytest.skip("only RTX compiles on load")
    monkeypatch.setenv("TRT_PIPELINE_CACHE", str(tmp_path))
    sizes = []
    for _ in range(2):
        with Engine.load(folder) as engine:
            assert_right(engine(feed()), feed())
        (file,) = (tmp_path / "kernels").iterdir()
        sizes.append(file.stat().st_size)
        file.write_bytes(file.read_bytes()[:100])
    assert min(sizes) > 1000


def test_layers_are_timed_and_warm_up_captures_every_tuned_shape(engine):
    engine.warm_up()
    assert engine.graph_count == 4
    times = engine.layer_times(feed(32, 128))
    assert times and min(times.values()) > 0 and engine.device_time(feed()) > 0


def test_a_warm_up_ends_beside_a_thread_that_never_pauses(engine):
    with ThreadPoolExecutor(1) as pool:
        warming, given = pool.submit(engine.warm_up), feed()
        while not warming.done():
            assert_right(engine(given), given)
        warming.result()
    assert engine.graph_count == 4


def test_memory_stays_flat(folder, tmp_path, monkeypatch):
    """Other programs change the GPU's free memory, so run this alone. `make test-gpu` does."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself")
    monkeypatch.setenv("TRT_PIPELINE_CACHE", str(tmp_path))
    feeds = [feed(), feed(2, 3), feed(2, 4)]

    def used():
        gc.collect()
        with cuda.Device(0):
            return np.array([psutil.Process().memory_info().rss, -cuda.free_memory()]) / 2**20

    def growth(step, warm_up, count):
        for _ in range(warm_up):
            step()
        before = used()
        for _ in range(count):
            step()
        return used() - before

    def load():
        with Engine.load(folder) as engine:
            list(map(engine, feeds))
            list(engine.map(feeds))

    def load_by_hand():
        """RTX 1.4 itself keeps some memory for each context. This is the same work with TensorRT's API alone."""
        runtime = backend.api.Runtime(backend.logger)
        plain = runtime.deserialize_cuda_engine((folder / "model.engine").read_bytes())
        config = plain.create_runtime_config()
        config.set_runtime_cache(kernels := config.create_runtime_cache())
        kernels.deserialize(compiled)
        for profile, batches in ((0, feeds[:1]), (plain.num_optimization_profiles - 1, feeds[1:] * 2)):
            context = plain.create_execution_context(config)
            context.set_optimization_profile_async(profile, stream.address)
            for given in batches:
                for name in ("a", "b", "gap", "total"):
                    context.set_tensor_address(name, memory.address)
                assert all(context.set_input_shape(name, array.shape) for name, array in given.items())
                assert context.execute_async_v3(stream.address)
                stream.synchronize()
        kernels.serialize()
        del context, config, kernels, plain

    with Engine.load(folder) as engine:
        calls = growth(lambda: [engine(given) for given in feeds], 1000, 33_334)
    loads = growth(load, 10, 100)
    if BACKEND.name != "rtx":
        print("MiB gained on the host and the GPU:", calls, loads)
        assert (calls < [30, 8]).all() and (loads < [30, 8]).all()
        return
    backend, compiled = trt.load("rtx"), next((cache_folder() / "kernels").iterdir()).read_bytes()[32:]
    with (device := cuda.Device(0)):
        stream, memory = cuda.Stream(device), cuda.DeviceMemory(device, 1 << 20)
        unavoidable = growth(load_by_hand, 10, 100)
    print("MiB gained on the host and the GPU:", calls, loads, unavoidable)
    assert (calls < [30, 8]).all() and (loads - unavoidable < [30, 8]).all()


def test_an_engine_from_a_damaged_graph_fails_on_the_gpu_alone(project):
    """The graph is put back before validation, so only the engine itself is wrong."""
    project.single("onnx", dense(), {"x": normal(8, 8)})
    project.update()
    path = project.root / "artifacts/precision/e/model.onnx"
    good, manifest = path.read_bytes(), project.manifest()
    onnx.save(dense(normal(8, 4) * np.float32(1.1)), path)
    runner.run_planned(project.params, "build", "e")
    path.write_bytes(good)
    damaged = project.manifest()
    damaged.hashes["onnx"] = manifest.hashes["onnx"]
    damaged.save(project.engine_folder())
    for stage, name in (("validate", "e"), ("benchmark", "e"), ("report", "all")):
        runner.run_planned(project.params, stage, name)
    entry = project.metrics["engines"]["e"]
    assert (entry["status"], entry["first_difference"]) == ("failed", "engine")
    with Engine.load(project.engine_folder(), allow_failed=True) as engine, pytest.raises(AssertionError):
        assert_close(engine({"x": normal(8, 8)})["y"], np.tanh(normal(8, 8) @ normal(8, 4)))


@pytest.mark.parametrize("batches", [(1, 8, 2, 32), (8, 1, 3, 1, 32), (2, 1, 17), (*[1] * 20, 5, *[5] * 20, 1, 9)])
def test_results_do_not_depend_on_the_order_of_batch_sizes(run, tmp_path, batches):
    weight, bias = normal(256, 100), normal(100)
    onnx.save(graph("(float[n, 256] x) => (float[n, 100] y) { y = Gemm(x, w, b) }", w=weight, b=bias), "m.onnx")
    run("convert", "m.onnx", "-o", "m.trt", "--minShapes=x:1x256", "--optShapes=x:8x256", "--maxShapes=x:32x256")
    (bare := tmp_path / "bare.engine").write_bytes((tmp_path / "m.trt").read_bytes())
    for _ in range(2):  # the second time with the kernels that the first has kept
        with Engine.load(bare) as engine:
            for batch in batches:
                x = normal(batch, 256)
                assert_close(engine({"x": x})["y"], x @ weight + bias)
