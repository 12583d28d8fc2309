"""The `onnx.backend` interface. `python -m benchmarks.conformance` takes it through ONNX's own tests."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import HAS_GPU, REPOSITORY, dense, graph, normal

from pipeline import backend
from pipeline.config.build import BuildSettings
from pipeline.errors import EngineError, InputError, PipelineError, SettingsError
from pipeline.paths.onnx import static_shapes
from pipeline.runtime import Manifest

SUM = graph("(float[a, b] x, int64[1] axes) => (float[c] y) { y = ReduceSum<keepdims=0>(x, axes) }")


def test_it_supports_the_gpus_that_are_there():
    assert [backend.supports_device(name) for name in ("CUDA", "CUDA:0")] == [HAS_GPU, HAS_GPU]
    assert not any(map(backend.supports_device, ("CPU", "CUDA:99", "cuda:x")))
    with pytest.raises(EngineError, match="not on 'CPU'"):
        backend.prepare(dense(), "CPU")


def test_prepare_refuses_operators_and_options_at_once():
    with pytest.raises(PipelineError, match="Det node 'Det_0': not supported"):
        backend.prepare(graph("(float[2, 2] x) => (float y) { y = Det(x) }"))
    with pytest.raises(EngineError, match="'x' is uint16"):
        backend.prepare(graph("(uint16[2] x) => (uint16[2] y) { y = Add(x, x) }"))
    with pytest.raises(SettingsError, match="no option 'fp16'"):
        backend.prepare(dense(), fp16=True)
    with pytest.raises(SettingsError, match="optimization_level"):
        backend.prepare(dense(), optimization_level=9)


@pytest.mark.parametrize("inputs", [[], [normal(2, 8)] * 2, {"z": normal(2, 8)}, normal(2, 7), np.ones((2, 8))])
def test_wrong_inputs_are_named(inputs):
    with pytest.raises(InputError, match="model takes"):
        backend.prepare(dense(), max_batch_size=4, max_workspace_size=1 << 28).run(inputs)


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_with_no_gpu_nothing_runs_on_the_cpu_instead():
    with pytest.raises(EngineError, match="needs an NVIDIA GPU"):
        backend.run_model(dense(), normal(2, 8))


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_a_node_takes_its_inputs_by_name():
    node = onnx.helper.make_node("Relu", ["x"], ["y"])
    with pytest.raises(InputError, match="takes x, and was given z"):
        backend.run_node(node, {"z": normal(2)})
    with pytest.raises(EngineError, match="needs an NVIDIA GPU"):
        backend.run_node(node, {"x": normal(2)})


def test_only_the_inputs_that_tensorrt_wants_as_constants_become_them(tmp_path):
    product = graph("(float[a, b] x, float[b, c] w) => (float[a, c] y) { y = MatMul(x, w) }")
    for model, second, left in ((SUM, {"axes": np.array([1])}, ["x"]), (product, {"w": normal(3, 4)}, ["x", "w"])):
        (folder := tmp_path / left[-1]).mkdir()
        static_shapes.write(ir.from_proto(model), {"x": normal(2, 3), **second}, BuildSettings(backend="rtx"), folder)
        assert [tensor.name for tensor in Manifest.load(folder).inputs] == left


POOL = """(float[1, 1, 8, 8] x) => (float[1, 1, 2, 2] y) {{
    y = {}<kernel_shape=[2, 2], strides=[4, 4], ceil_mode=1{}>(x)
}}"""


def written(model, feed, folder):
    static_shapes.write(ir.from_proto(model), feed, BuildSettings(backend="rtx"), folder)
    return Manifest.load(folder)


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool", "LpPool"])
def test_what_tensorrt_gets_wrong_is_rewritten_or_refused(tmp_path, operator):
    feed = {"x": normal(1, 1, 8, 8)}
    assert written(graph(POOL.format(operator, ""), 19), feed, tmp_path).outputs[0].shape == (1, 1, 2, 2)
    with pytest.raises(PipelineError, match="would keep a last window"):
        written(graph(POOL.format(operator, ", dilations=[2, 2]"), 19), feed, tmp_path)


def test_random_numbers_are_refused():
    with pytest.raises(PipelineError, match="draws random numbers"):
        backend.prepare(graph("(float[2] x) => (float[2] y) { y = RandomUniformLike(x) }"))


def test_the_recorded_node_tests_show_nothing_wrong_but_rounding():
    results = json.loads((REPOSITORY / "benchmarks/conformance.json").read_text())["tests"]
    wrong = {name: why for name, (_, outcome, why) in results.items() if outcome == "wrong"}
    misjudged = {f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")}  # by ONNX 1.23
    assert all(float(why.removeprefix("error ")) < 1e-3 for name, why in wrong.items() if name not in misjudged)
