"""What only full TensorRT builds. These run on 8.6, 10 and 11 alike."""

import json
import os
import shutil
import time

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from integration.test_precision import MLP
from support import RELEASE, REPOSITORY, Project, assert_close, dense, graph, needs_tensorrt, normal, shell

from pipeline.errors import EngineError, InputError, PipelineError
from pipeline.graph import cpu
from pipeline.runtime import Engine, trt

pytestmark = [pytest.mark.gpu, needs_tensorrt]
CONVS = """(float[batch, 32, 16, 16] x) => (float[batch, 32, 16, 16] y) {
    h = Conv<pads=[1, 1, 1, 1]>(x, a) r = Relu(h) y = Conv<pads=[1, 1, 1, 1]>(r, b) }"""
KERNELS = {name: normal(32, 32, 3, 3, seed=seed) / 17 for seed, name in enumerate("ab")}
IMAGES = {"x": normal(8, 32, 16, 16)}
ON_TENSORRT = {"backend": "tensorrt", "dims": {"batch": 8}}


def verbose_build(project, monkeypatch, capfd):
    """Return TensorRT's own log of the build."""
    project.update("precision")
    with monkeypatch.context() as patch:
        patch.setenv("TRT_PIPELINE_VERBOSE", "1")
        project.update("build")
    return capfd.readouterr().err


def test_int8_by_calibration_runs_int8_kernels(project, monkeypatch, capfd):
    project.single("onnx", graph(CONVS, **KERNELS), IMAGES, {**ON_TENSORRT, "precision": "int8"})
    project.prepare_elsewhere(monkeypatch)
    log, entry = verbose_build(project, monkeypatch, capfd), project.entry()
    assert (entry["status"], entry["low_precision_share"] > 0.99) == ("passed", True), entry["reason"]
    assert 0.002 < entry["error"] < 0.05
    assert any("Layer(" in line and "Conv" in line and "int8" in line.lower() for line in log.splitlines())


def test_an_int8_classifier_that_ends_as_a_resnet_does(project, monkeypatch):
    text = """(float[batch, 32, 16, 16] x) => (float[batch, 32] y) {
        h = Conv(x, b) skip = Relu(h) c = Conv<pads=[1, 1, 1, 1]>(skip, a) sum = Add(c, skip) r = Relu(sum)
        p = GlobalAveragePool(r) f = Flatten(p) y = Gemm<transB=1>(f, w) }"""
    model = graph(text, **KERNELS, w=normal(32, 32))
    project.single("onnx", model, {"x": normal(64, 32, 16, 16)}, {"backend": "tensorrt", "precision": "int8"})
    project.prepare_elsewhere(monkeypatch)
    entry = project.entry()
    assert (entry["status"], entry["fp32_nodes"], entry["fp16_nodes"]) == ("passed", [], []), entry["reason"]


@pytest.mark.parametrize("stored_as_int8", [False, True])
def test_a_model_from_quantization_aware_training_keeps_its_scales(project, stored_as_int8):
    kernel, scales = KERNELS["a"], np.abs(KERNELS["a"]).max(axis=(1, 2, 3)) / np.float32(127)
    quantized = np.round(kernel / scales[:, None, None, None]).astype(np.int8)
    text = f"""(float[batch, 32, 16, 16] x) => (float[batch, 32, 14, 14] y) {{
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        {"" if stored_as_int8 else "wq = QuantizeLinear<axis=0>(w, ws, wz)"}
        wd = DequantizeLinear<axis=0>(wq, ws, wz) y = Conv(d, wd) }}"""
    weights = {"wq": quantized} if stored_as_int8 else {"w": kernel}
    model = graph(text, s=np.float32(0.25), z=np.int8(0), ws=scales, wz=np.zeros(32, np.int8), **weights)
    project.single("onnx", model, IMAGES, {**ON_TENSORRT, "precision": "int8"})
    entry = project.entry()
    assert entry["status"] == "passed" and entry["error"] < 1e-3, entry  # a step of 0.25 alone would give 0.07


def test_outputs_whose_size_depends_on_the_data(project):
    text = """(float[1, 64, 4] boxes, float[1, 2, 64] scores) => (int64[n, 3] kept, int64[3, m] high) {
        kept = NonMaxSuppression<center_point_box=1>(boxes, scores, most, iou, least)
        above = Greater(scores, least) high = NonZero(above) }"""
    model = graph(text, most=np.int64([64]), iou=np.float32([0.4]), least=np.float32([0.6]))
    draw = np.random.default_rng(0)
    feed = {"boxes": draw.uniform(1, 6, (1, 64, 4)).astype("f"), "scores": draw.uniform(0, 1, (1, 2, 64)).astype("f")}
    feed["scores"][:, 1] /= 2  # TensorRT orders the boxes of all classes by score, and ONNX class by class
    project.single("onnx", model, feed, {"backend": "tensorrt"})
    entry = project.entry()
    assert entry["status"] == "passed", entry["reason"]
    with Engine.load(project.engine_folder()) as engine, pytest.warns(match="depends on the data"):
        for factor in (1, 0.8, 0, 1.5):
            scores = feed["scores"] * np.float32(factor)
            outputs = engine({**feed, "scores": scores})
            assert np.array_equal(outputs["high"], np.nonzero(scores > 0.6))
            assert len(outputs["kept"]) <= outputs["high"].shape[1] and bool(factor) == bool(len(outputs["kept"]))


LEVEL = """on{n} = Equal(level, {number}) found{n} = NonZero(on{n}) rows{n} = Transpose(found{n})
    list{n} = Squeeze(rows{n}, one) own{n} = Gather(rois, list{n}) corners{n} = Gather<axis=1>(own{n}, corners)
    first{n} = Gather<axis=1>(own{n}, first) image{n} = Cast<to=7>(first{n})
    pooled{n} = RoiAlign<output_height=7, output_width=7, sampling_ratio=2>({map}, corners{n}, image{n})
    column{n} = Reshape(rows{n}, column) count{n} = Shape(list{n}) size{n} = Concat<axis=0>(count{n}, each)
    free{n} = Equal(size{n}, unknown) whole{n} = Where(free{n}, one, size{n}) places{n} = Expand(column{n}, whole{n})
    merged{n} = ScatterElements({earlier}, places{n}, pooled{n})"""


@pytest.mark.skipif(RELEASE != (8, 6), reason="only this release has the rewrite")
@pytest.mark.filterwarnings("ignore:.*without CUDA graphs")
def test_a_feature_pyramid_may_have_a_level_with_no_box(project):
    """This runs the rewritten graph. Only a whole Faster R-CNN shows the fault that the rewrite avoids."""
    text = f"""(float[1, 8, 20, 20] x, float[1, 16, 5] boxes) => (float[n, 8, 7, 7] y) {{
        all = Squeeze(boxes, zero) left = Gather<axis=1>(all, second) good = Greater(left, least) kept = NonZero(good)
        numbers = Squeeze(kept, zero) rois = Gather(all, numbers) right = Gather<axis=1>(rois, fourth) other = Tanh(x)
        share = Div(right, wide) step = Floor(share) level = Cast<to=7>(step)
        count = Shape(numbers) size = Concat<axis=0>(count, each) zeros = ConstantOfShape(size)
        {LEVEL.format(n=0, number="zero", map="x", earlier="zeros")}
        {LEVEL.format(n=1, number="one", map="other", earlier="merged0")} y = Neg(merged1) }}"""
    places = {"zero": [0], "one": [1], "first": 0, "second": 1, "fourth": 3, "corners": [1, 2, 3, 4], "unknown": [-1]}
    model = graph(text, **places, column=[-1, 1, 1, 1], each=[8, 7, 7], least=np.float32(1), wide=np.float32(14))
    boxes = np.random.default_rng(0).uniform([0, 0, 0, 9, 9], [0, 6, 6, 19, 19], (1, 16, 5)).astype(np.float32)
    x, engine = normal(1, 8, 20, 20), {"backend": "tensorrt", "build": {"optimization_level": 0}}
    project.single("onnx", model, {"x": x, "boxes": boxes}, engine)
    for rois in (boxes, boxes.clip(max=13), boxes + np.float32([0, 0, 0, 6, 0])):
        project.expect(feed := {"x": x, "boxes": rois}, **cpu.Runner(ir.from_proto(model))(feed))
    assert project.entry()["rewrites"]["roi-levels"] == 2


@pytest.mark.skipif(RELEASE != (8, 6), reason="a fault of TensorRT 8.6.0")
def test_an_nms_of_any_length_beside_fp16_is_refused_with_a_way_out(project):
    text = """(float[1, 64, 4] boxes, float[1, 1, 64] scores) => (int64[n, 3] kept, float[1, 1, 8] y) {
        kept = NonMaxSuppression<center_point_box=1>(boxes, scores, most, iou) y = MatMul(scores, w) }"""
    model = graph(text, most=[64], iou=np.float32([0.4]), w=normal(64, 8))
    feed = {"boxes": np.abs(normal(1, 64, 4)), "scores": np.abs(normal(1, 1, 64))}
    project.single("onnx", model, feed, {"backend": "tensorrt", "precision": "fp16"})
    with pytest.raises(PipelineError, match="Use fp32, or end the model before its NMS"):
        project.update()


def test_int64_inputs_are_taken_and_their_range_is_checked(project):
    table, ids = normal(50, 8), np.arange(12).reshape(4, 3)
    text = "(int64[batch, 3] ids) => (float[batch, 3, 8] y) { y = Gather(table, ids) }"
    project.single("onnx", graph(text, table=table), {"ids": ids})
    project.expect({"ids": ids}, y=table[ids])
    if RELEASE < (10, 0):
        with pytest.raises(InputError, match="do not fit the engine's int32"):
            project.outputs({"ids": ids + 2**32})


def test_nodes_kept_in_fp32_stay_there(project):
    """Between the first matmul and the last, values are far beyond fp16's range."""
    factors = {"w0": 1e3, "w1": 1e3, "w2": 1e-3, "w3": 1e-3}
    weights = {name: normal(256, 256, seed=n) * np.float32(k / 16) for n, (name, k) in enumerate(factors.items())}
    engine = {"precision": "fp16", "dims": {"batch": 2048}, "search": {"min_share": 0}, "build": {"tf32": False}}
    project.single("onnx", graph(MLP.replace("32", "256"), **weights), {"x": normal(2048, 256)}, engine)
    entry = project.entry()
    assert entry["status"] == "passed" and 0 < entry["low_precision_share"] < 1, entry["reason"]
    assert project.manifest().network.keys() >= {"float16", "float32"}


def test_a_second_build_times_no_kernel_again(project, monkeypatch, capfd, tmp_path):
    monkeypatch.setenv("TRT_PIPELINE_CACHE", str(tmp_path / "cache"))
    project.single("onnx", graph(CONVS, **KERNELS), IMAGES, {**ON_TENSORRT, "precision": "fp16"})
    timed = []
    for _ in range(2):
        shutil.rmtree(project.engine_folder(), ignore_errors=True)
        start = time.perf_counter()
        timed.append(verbose_build(project, monkeypatch, capfd).count(" Time: "))
        with capfd.disabled():
            print(f"build: {time.perf_counter() - start:.1f} s, {timed[-1]} timings")
    assert timed[0] > 20 and timed[1] < timed[0] / 10
    assert project.entry()["status"] == "passed"


def test_weights_that_are_2_4_sparse_are_offered_sparse_kernels(project, monkeypatch, capfd):
    sparse = {name: kernel * np.float32([1, 1, 0, 0] * 8)[:, None, None] for name, kernel in KERNELS.items()}
    engine = {**ON_TENSORRT, "precision": "fp16", "build": {"sparsity": True}}
    project.single("onnx", graph(CONVS, **sparse), IMAGES, engine)
    log = verbose_build(project, monkeypatch, capfd)
    assert any("(Sparsity)" in line and "eligible" in line and "Conv_0" in line for line in log.splitlines())
    assert project.entry()["status"] == "passed"


def test_a_dla_refuses_dynamic_shapes(project):
    project.single("onnx", dense(), {"x": normal(8, 8)}, {"precision": "fp16", "build": {"dla": True}})
    with pytest.raises(PipelineError, match="a DLA takes only fixed shapes"):
        project.update()


def built_by_another_tool(*flags):
    backend = trt.load("tensorrt")
    builder = backend.create_builder()
    network, config, profile = (
        backend.create_network(builder),
        builder.create_builder_config(),
        builder.create_optimization_profile(),
    )
    parser = backend.api.OnnxParser(network, backend.logger)
    assert parser.parse(dense().SerializeToString())
    profile.set_shape("x", (1, 8), (2, 8), (4, 8))
    config.add_optimization_profile(profile)
    for flag in flags:
        config.set_flag(getattr(backend.api.BuilderFlag, flag))
    built = builder.build_serialized_network(network, config)
    if built is None and "VERSION_COMPATIBLE" in flags and RELEASE < (10, 0):
        pytest.skip("the wheel of TensorRT 8.6.0 has no lean runtime to embed")
    return bytes(built)


def test_an_engine_with_the_header_of_ultralytics(tmp_path):
    header, file, feed = json.dumps({"names": {0: "person"}}).encode(), tmp_path / "m.engine", {"x": normal(3, 8)}
    file.write_bytes(len(header).to_bytes(4, "little") + header + built_by_another_tool())
    with Engine.load(file) as engine:
        for size in (*[3] * 20, 2, 3):
            assert_close(engine({"x": feed["x"][:size]})["y"], np.tanh(feed["x"][:size] @ normal(8, 4)))
        assert engine.layer_times(feed)


def test_a_bare_engine_with_host_code_loads_only_when_that_is_allowed(tmp_path):
    file, feed = tmp_path / "m.engine", {"x": normal(3, 8)}
    file.write_bytes(built_by_another_tool("VERSION_COMPATIBLE"))
    with pytest.raises(EngineError, match="allow_host_code=True"):
        Engine.load(file)
    with Engine.load(file, allow_host_code=True) as engine:
        assert_close(engine(feed)["y"], np.tanh(feed["x"] @ normal(8, 4)))


@pytest.mark.skipif(
    "TENSORRT_INCLUDE" not in os.environ, reason="needs nvcc, and TensorRT's headers in TENSORRT_INCLUDE"
)
def test_the_plugin_example_passes_in_fp32_and_fp16(tmp_path, monkeypatch):
    project = Project(shutil.copytree(REPOSITORY / "examples/plugin", tmp_path / "plugin"))
    (command,) = (line for line in (REPOSITORY / "examples/README.md").read_text().splitlines() if "nvcc " in line)
    shell("sh", "-c", command, cwd=project.root)
    project.prepare_elsewhere(monkeypatch)
    project.stage("report")
    assert [(e["precision"], e["status"]) for e in project.metrics["engines"].values()] == [
        ("fp32", "passed"),
        ("fp16", "passed"),
    ]
    converted = onnx.load(project.root / "artifacts/precision/mlp-fp16/model.onnx").graph
    (custom,) = (node for node in converted.node if node.op_type == "SquaredRelu")
    assert {v.name: v.type.tensor_type.elem_type for v in converted.value_info}[
        custom.output[0]
    ] == onnx.TensorProto.FLOAT16
    with Engine.load(project.engine_folder("mlp-fp16")) as engine:
        print(engine.layers())
        assert engine({"input": normal(5, 64)})["output"].shape == (5, 16)
