"""`infer`, and engines that have no manifest."""

import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support import HAS_GPU, assert_close, cli, dense, graph, normal

from pipeline.cli import samples
from pipeline.runtime import Engine, InputError, trt
from pipeline.runtime.engine import locate
from pipeline.runtime.manifest import Tensor

MEANS = "(float[batch, 3, h, w] image) => (float[batch, 3] file) { file = ReduceMean<axes=[2, 3], keepdims=0>(image) }"
NO_GPU = 0 if HAS_GPU else 1


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """It gives the mean of each channel."""
    folder = tmp_path_factory.mktemp("engine")
    onnx.save(graph(MEANS), folder / "m.onnx")
    ends = ["--minShapes=image:1x3x4x4", "--optShapes=image:2x3x8x8", "--maxShapes=image:4x3x16x16"]
    assert cli("convert", folder / "m.onnx", "-o", folder / "m.trt", *ends) == 0
    return folder / "m.trt"


def test_the_copied_form_is_nhwc_unless_torch_mode_is_given(run, engine):
    sizes = [f"--model={engine}", "--b", "1", "--h", "16", "--w", "8"]
    assert "As NHWC the sizes give [1, 16, 8, 3]" in run("infer", *sizes, "-c", "3", code=2)
    text = run("infer", *sizes, "--c", "3", "--torch_mode", code=NO_GPU)
    assert ("image float32[1, 3, 16, 8]" if HAS_GPU else "needs an NVIDIA GPU") in text


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--shapes=image:99999999999x3x8x8"], 1, "batch 1 to 4"),
        (["--input", "gone.npz"], 2, "gone.npz is not a file"),
        (["--input", "flat.npz"], 2, "has shape [2, 5]"),
        (["--input", "objects.npz"], 1, "never unpickled"),
        (["--input", "flat.npz", "--output", "flat.npz"], 2, "other than the input"),
        (["--input", "flat.npz", "--b", "2"], 2, "shapes of their own"),
        (["--input", "red.png", "--mean", "1,2"], 2, "one for each of the 3 channels"),
        (["--input", "flat.npz", "--scale", "0", "--bgr"], 2, "Remove --scale, --bgr"),
        (["--mean", "0.5"], 2, "Remove --mean"),
        (["--input", "red.png", "--b", "4"], 2, "Remove --shapes and --b"),
        (["--input", "red.png", "--shapes=image:1x3x4x4"], 2, "Remove --shapes and --b"),
        (["--input", "red.png", "-c", "1"], 2, "with 3 channels"),
        (["--b", "0"], 2, "from 1 up"),
        (["--model=other.trt"], 2, "Name one engine"),
    ],
)
def test_wrong_input_is_refused_before_the_engine_loads(run, engine, arguments, code, message):
    np.savez("flat.npz", image=normal(2, 5))
    np.savez("objects.npz", image=np.array([{}]))
    Image.new("RGB", (5, 5), "red").save("red.png")
    assert message in run("infer", engine, *arguments, code=code)


def test_images_get_the_engines_layout_and_long_feeds_its_batches(engine, tmp_path):
    Image.new("RGB", (5, 9), (255, 51, 0)).save(file := tmp_path / "a.png")
    unset = dict.fromkeys(["b", "h", "w", "c", "scale", "std", "torch_mode", "shapes"])
    options = Namespace(input=[file] * 6, resize="crop", bgr=True, mean=[0.5], **unset)
    feed, origin = samples.read(manifest := locate(engine)[1], options)
    assert feed["image"].shape == (6, 3, 8, 8) and "6 bgr images" in origin
    assert_close(feed["image"][0, :, 0, 0], [-0.5, -0.3, 0.5])
    assert [(len(batch["image"]), rows) for batch, rows in samples.in_batches(manifest, feed)] == [(4, 4), (2, 2)]
    fixed = replace(manifest, inputs=(Tensor("image", "float32", (8, 3, 8, 8)),))
    assert [(len(batch["image"]), rows) for batch, rows in samples.in_batches(fixed, feed)] == [(8, 6)]
    sequence = replace(manifest, inputs=(Tensor("x", "float32", ("h", 1, 4)),))
    assert [rows for _, rows in samples.in_batches(sequence, {"x": normal(40, 1, 4)})] == [None]


@pytest.mark.gpu
@pytest.mark.parametrize("bare", [False, True])
def test_it_saves_and_times_the_outputs_for_arrays_and_images(run, engine, bare):
    engine = shutil.copy(engine, "bare.trt") if bare else engine
    np.savez("in.npz", image=(images := normal(9, 3, 8, 16)), labels=np.arange(9))
    result = run("infer", engine, "--input", "in.npz", "--output", "out.npz", "--json")
    assert_close(np.load("out.npz")["file"], images.mean((2, 3)))
    assert result["timing"]["device_ms"] > 0 and result["timing"]["shapes"] == {"image": [4, 3, 8, 16]}
    Image.new("RGB", (5, 9), (255, 51, 0)).save("a.png")
    assert "1 0.2 0" in run("infer", engine, "-i", "a.png")


@pytest.mark.gpu
def test_an_engine_from_tensorrts_own_api_loads_with_its_profiles(run):
    backend = trt.load("rtx")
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
def test_a_converted_engine_takes_a_pycuda_array(engine):
    driver, gpuarray = pytest.importorskip("pycuda.driver"), pytest.importorskip("pycuda.gpuarray")
    driver.init()
    context = driver.Device(0).make_context()
    try:
        with Engine.load(engine) as loaded:
            images = normal(2, 3, 8, 8)
            assert_close(loaded({"image": gpuarray.to_gpu(images)})["file"].numpy(), images.mean((2, 3)))
    finally:
        context.pop()
