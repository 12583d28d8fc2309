"""`infer`, and engines that have no manifest."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from integration.test_builder import wide
from PIL import Image
from support import BACKEND, RELEASE, assert_close, dense, graph, normal

from pipeline.runtime import Engine, InputError, trt


@pytest.mark.gpu
@pytest.mark.parametrize("bare", [False, True])
def test_it_saves_and_times_the_outputs_for_arrays_and_images(run, means_engine, bare):
    engine = means_engine
    engine = shutil.copy(engine, "bare.trt") if bare else engine
    np.savez("in.npz", image=(images := normal(9, 3, 8, 16)), labels=np.arange(9))
    result = run("infer", engine, "--input", "in.npz", "--output", "out.npz", "--json")
    assert_close(np.load("out.npz")["file"], images.mean((2, 3)))
    assert result["timing"]["device_ms"] > 0 and result["timing"]["shapes"] == {"image": [4, 3, 8, 16]}
    Image.new("RGB", (5, 9), (255, 51, 0)).save("a.png")
    assert "1 0.2 0" in run("infer", engine, "-i", "a.png")


@pytest.mark.gpu
def test_an_engine_that_takes_uint8_gets_an_images_own_pixels(run):
    text = """(uint8[batch, 6, 6, 3] x) => (float[batch, 3] y) {
        f = Cast<to=1>(x) y = ReduceMean<axes=[1, 2], keepdims=0>(f) }"""
    onnx.save(graph(text), "m.onnx")
    run("convert", "m.onnx", "-o", "m.trt", "--shapes=x:1x6x6x3")
    Image.new("RGB", (5, 9), (255, 51, 7)).save("a.png")
    run("infer", "m.trt", "-i", "a.png", "--output", "out.npz")
    assert_close(np.load("out.npz")["y"], [[255, 51, 7]])


@pytest.mark.gpu
@pytest.mark.skipif(BACKEND.name == "tensorrt" and RELEASE < (10,), reason="stripping weights needs TensorRT 10")
def test_an_engine_converted_without_its_weights_gets_them_on_load(run):
    model, feed, want = wide()
    onnx.save(model, "m.onnx")
    Path("out").mkdir()
    for name, flags in (("whole.trt", []), ("out/m.trt", ["--stripWeights"])):
        run("convert", "m.onnx", "-o", name, "--shapes=x:4x256", *flags)
    assert Path("out/m.trt").stat().st_size < Path("whole.trt").stat().st_size * 0.75  # RTX 1.4 keeps some
    Path("m.onnx").unlink()
    with Engine.load("out/m.trt") as engine:
        assert_close(engine(feed)["y"], want)


@pytest.mark.gpu
def test_an_engine_from_tensorrts_own_api_loads_with_its_profiles(run):
    backend = trt.load(BACKEND.name)
    builder = backend.create_builder()
    network, config = backend.create_network(builder), builder.create_builder_config()
    parser = backend.api.OnnxParser(network, backend.logger)
    assert parser.parse(dense().SerializeToString())
    for low, high in ((1, 2), (6, 8)):
        profile = builder.create_optimization_profile()
        profile.set_shape("x", (low, 8), (high, 8), (high, 8))
        config.add_optimization_profile(profile)
    config.profiling_verbosity = backend.api.ProfilingVerbosity.DETAILED
    Path("own.plan").write_bytes(builder.build_serialized_network(network, config))
    with Engine.load("own.plan") as engine:
        for rows in (1, 7):
            assert_close(engine({"x": normal(rows, 8)})["y"], np.tanh(normal(rows, 8) @ normal(8, 4)))
        with pytest.raises(InputError, match="No one profile"):
            engine({"x": normal(4, 8)})
    found = run("inspect", "own.plan", "--json")
    assert found["runs_here"] and len(found["profiles"]) == 2
    assert any(layer["precision"] for layer in found["layers"]), found["layers"]


@pytest.mark.gpu
def test_a_bare_engine_takes_the_values_that_set_a_shape(run):
    onnx.save(graph("(float[1, 1] x, int64[2] s) => (float[a, b] y) { y = Expand(x, s) }"), "m.onnx")
    run("convert", "m.onnx", "-o", "m.trt", "--minShapes=s:1x2", "--optShapes=s:2x3", "--maxShapes=s:4x5")
    Path("m.trt.manifest.json").unlink()
    assert run("infer", "m.trt", "--shapes=s:4x2", "--json")["outputs"]["y"]["shape"] == [4, 2]


@pytest.mark.gpu
def test_a_converted_engine_takes_a_pycuda_array(means_engine):
    engine = means_engine
    driver, gpuarray = pytest.importorskip("pycuda.driver"), pytest.importorskip("pycuda.gpuarray")
    driver.init()
    context = driver.Device(0).make_context()
    try:
        with Engine.load(engine) as loaded:
            images = normal(2, 3, 8, 8)
            assert_close(loaded({"image": gpuarray.to_gpu(images)})["file"].numpy(), images.mean((2, 3)))
    finally:
        context.pop()
