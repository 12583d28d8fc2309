"""Rewrites, for speed or for TensorRT's sake, must leave the result as it is."""

import runpy

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from support import BACKEND, GOOD, graph, normal

from pipeline.building import parser
from pipeline.building.builder import Builder
from pipeline.config.build import BuildSettings
from pipeline.errors import PipelineError
from pipeline.graph import cpu
from pipeline.runtime import trt

ATTENTION = """(float[batch, 4, 8] x, bool[batch, 4, 4] seen) => (float[batch, 4, 8] y) {
    keys = Transpose<perm=[0, 2, 1]>(x) scores = MatMul(x, keys) mask = Where(seen, zero, lowest)
    masked = Add(scores, mask) p = Softmax<axis=-1>(masked)
    empty = IsNaN(p) guarded = Where(empty, zero, p) mixed = MatMul(guarded, x) y = Neg(mixed) }"""


@pytest.mark.engine_or_graph
def test_a_mask_of_float32s_lowest_value_does_not_keep_attention_in_fp32(project):
    model = graph(ATTENTION, zero=np.float32(0), lowest=np.finfo(np.float32).min)
    feed = {"x": normal(2, 4, 8), "seen": np.tril(np.ones((2, 4, 4), bool))}
    project.single("onnx", model, feed, engine={"precision": "fp16"})
    assert project.expect(feed, **cpu.Runner(ir.from_proto(model))(feed))["fp32_nodes"] == []


MEAN, STD = np.float32([0.5, 0.4, 0.3]), np.float32([0.2, 0.3, 0.4])
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 5, 3), np.uint8)
NORMALISED = ((PIXELS / 255 - MEAN) / STD).astype(np.float32)


@pytest.mark.parametrize(
    ("nchw", "reverse", "precision"), [(True, False, "fp16"), (True, True, "fp32"), (False, True, "fp16")]
)
@pytest.mark.engine_or_graph
def test_preprocess_makes_the_engine_take_uint8_nhwc(project, nchw, reverse, precision):
    x = NORMALISED.transpose(0, 3, 1, 2) if nchw else NORMALISED
    shape = f"batch, {', '.join(map(str, x.shape[1:]))}"
    stated = {"scale": 1 / 255, "mean": MEAN.tolist(), "std": STD.tolist(), "reverse_channels": reverse}
    model = graph(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Tanh(x) }}")
    project.single("onnx", model, {"x": x}, engine={"preprocess": stated, "precision": precision})
    project.expect({"x": PIXELS[..., ::-1] if reverse else PIXELS}, y=np.tanh(x))
    assert str(project.manifest().inputs[0]) == "x uint8[batch, 6, 5, 3]"


def test_preprocess_that_contradicts_the_samples_is_refused(project):
    model = graph("(float[batch, 6, 5, 3] x) => (float[batch, 6, 5, 3] y) { y = Tanh(x) }")
    project.single("onnx", model, {"x": NORMALISED}, engine={"preprocess": {"scale": 1 / 255}})
    with pytest.raises(PipelineError, match=r"engines\.e\.preprocess: .*not 0 to 255"):
        project.update()


@pytest.mark.engine_or_graph
def test_fp16_inputs_and_outputs(project):
    model = graph("(float[batch, n] x) => (float[batch, n] y) { y = Tanh(x) }")
    project.single(
        "onnx", model, {"x": normal(4, 8)}, dims={"n": {"min": 2}}, engine={"precision": "fp16", "io": "fp16"}
    )
    assert project.expect({"x": normal(4, 8)}, y=np.tanh(normal(4, 8)))["status"] == GOOD
    manifest = project.manifest()
    assert [str(t) for t in (*manifest.inputs, *manifest.outputs)] == ["x float16[batch, n]", "y float16[batch, n]"]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.engine_or_graph
def test_pytorchs_attention_comes_out_as_the_pattern_that_tensorrt_fuses(project, masked):
    text = """
        import torch
        class Net(torch.nn.Module):
            def forward(self, x, seen=None):
                return torch.nn.functional.scaled_dot_product_attention(x, x.sin(), x.cos(), seen)
    """
    module = runpy.run_path(project.write("models/net.py", text))
    feed = {"x": normal(2, 3, 5, 8), **({"seen": np.tril(np.ones((2, 1, 5, 5), bool))} if masked else {})}
    project.single("torch", "models/net.py:Net", feed)
    project.expect(feed, output=module["Net"]()(*map(torch.from_numpy, feed.values())))
    kinds = [node.op_type for node in ir.load(project.root / "artifacts/precision/e/model.onnx").graph]
    fused = kinds[: len(kinds) - kinds[::-1].index("MatMul")]  # after it, a row that sees nothing is set to zero
    assert (fused.count("Mul"), kinds.count("Reshape"), kinds[kinds.index("Softmax") + 1 :].count("MatMul")) == (
        1,
        0,
        1,
    )
    assert "IsNaN" not in fused


@pytest.mark.engine_or_graph
def test_defaults_that_tensorrts_parser_misreads_are_respelled(project):
    body = """(float[1, 1, 4, 4] x, float[1, 4, 4, 2] g) => (float[1, 1, 4, 4] y) {
        s = GridSample<mode="linear">(x, g) y = Trilu(s) }"""
    feed = {"x": normal(1, 1, 4, 4), "g": np.tanh(normal(1, 4, 4, 2))}
    sampled = torch.nn.functional.grid_sample(*map(torch.from_numpy, feed.values()), align_corners=False)
    project.single("onnx", graph(body, opset=20), feed)
    project.expect(feed, y=np.triu(sampled.numpy()))
    sample, triangle = ir.load(project.root / "artifacts/precision/e/model.onnx").graph
    assert "mode" not in sample.attributes and triangle.attributes.get_int("upper") == 1


CUBIC = """(float[2, 3, 5, 6] x, float[2, 4, 4, 2] g) => (float[2, 3, 4, 4] y) {{
    y = GridSample<mode="cubic", align_corners={}>(x, g) }}"""


def test_the_parser_reads_a_cubic_grid_sample_as_cubic(tmp_path):
    onnx.save(graph(CUBIC.format(0), opset=20), path := tmp_path / "m.onnx")
    backend = trt.load(BACKEND.name)
    _holds_weights = parser.parse(builder := Builder(backend, BuildSettings().build), path)
    (layer,) = (layer for layer in builder.network if layer.type == backend.api.LayerType.GRID_SAMPLE)
    layer.__class__ = backend.api.IGridSampleLayer
    assert layer.interpolation_mode == backend.api.InterpolationMode.CUBIC


@pytest.mark.engine_or_graph
@pytest.mark.parametrize("align_corners", [False, True])
def test_a_cubic_grid_sample_matches_pytorch(project, align_corners):
    feed = {"x": normal(2, 3, 5, 6), "g": np.tanh(normal(2, 4, 4, 2))}
    tensors = map(torch.from_numpy, feed.values())
    sampled = torch.nn.functional.grid_sample(*tensors, mode="bicubic", align_corners=align_corners)
    project.single("onnx", graph(CUBIC.format(int(align_corners)), opset=20), feed)
    project.expect(feed, y=sampled.numpy())


@pytest.mark.engine_or_graph
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_align_corners_with_fractional_scales_matches_pytorch_and_draws_no_warning(project, mode):
    body = f"""(float[1, 2, 7, 9] x) => (float[1, 2, 4, 5] y) {{
        y = Resize<mode="{mode}", coordinate_transformation_mode="align_corners">(x, , scales) }}"""
    x = normal(1, 2, 7, 9)
    resized = torch.nn.functional.interpolate(torch.from_numpy(x), None, 0.6, f"bi{mode}", align_corners=True)
    project.single("onnx", graph(body, scales=np.float32([1, 1, 0.6, 0.6])), {"x": x})
    project.expect({"x": x}, y=resized.numpy())
    assert "may be wrong" not in (project.root / "artifacts/simplify/m/simplify.json").read_text()


@pytest.mark.engine_or_graph
@pytest.mark.parametrize(("direction", "sides"), [("forward", 1), ("reverse", 1), ("bidirectional", 2)])
def test_a_small_gru_runs_at_batch_1(project, direction, sides):
    body = f"""(float[3, 1, 2] x) => (float[3, {sides}, 1, 5] y, float[{sides}, 1, 5] h) {{
        y, h = GRU<hidden_size=5, direction="{direction}">(x, w, r) }}"""
    model, feed = graph(body, w=normal(sides, 15, 2), r=normal(sides, 15, 5)), {"x": normal(3, 1, 2)}
    project.single("onnx", model, feed)
    project.expect(feed, **cpu.Runner(ir.from_proto(model))(feed))
    assert "may be wrong" not in (project.root / "artifacts/simplify/m/simplify.json").read_text()


@pytest.mark.engine_or_graph
@pytest.mark.parametrize(("batch", "spread"), [(1, 1), ("batch", 300)])  # the squares of the second overflow fp16
def test_a_group_norm_between_a_convolution_and_a_silu_runs_in_fp16(project, batch, spread):
    body = f"""(float[{batch}, 4, 64, 64] x) => (float[{batch}, 512, 64, 64] y) {{
        c = Conv<pads=[1, 1, 1, 1]>(x, w) groups = Reshape(c, grouped) n = InstanceNormalization(groups, ones, zeros)
        back = Reshape(n, whole) gate = Sigmoid(back) y = Mul(back, gate) }}"""
    shapes = {"grouped": np.int64([0, 32, -1]), "whole": np.int64([0, 512, 64, 64])}
    model = graph(body, w=normal(512, 4, 3, 3), ones=np.ones(32, "f4"), zeros=np.zeros(32, "f4"), **shapes)
    project.single("onnx", model, feed := {"x": normal(1, 4, 64, 64) * spread}, {"precision": "fp16"})
    project.expect(feed, **cpu.Runner(ir.from_proto(model))(feed))


def test_an_input_that_feeds_a_loop_keeps_its_name(project):
    body = """(float[1, 1, 4, 4] x, bool go) => (float[1, 1, 2, 2] y) {
        z = Loop(n, go, x) <body = step (int64 i, bool again, float[1, 1, 4, 4] a) => (bool on, float[1, 1, 4, 4] b) {
            on = Identity(again) b = Add(a, a) }>
        y = MaxPool<kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1>(z) }"""
    project.single("onnx", graph(body, n=3), {"x": normal(1, 1, 4, 4), "go": np.array(True)})
    project.update("build")
    assert [tensor.name for tensor in project.manifest().inputs] == ["x", "go"]


@pytest.mark.engine_or_graph
def test_a_slice_of_the_first_axes_need_not_name_them(project):
    body = "(float[4, 5, 6] x) => (float[2, 3, 6] y) { y = Slice(x, starts, ends) }"
    project.single("onnx", graph(body, starts=[1, 0], ends=[3, 3]), feed := {"x": normal(4, 5, 6)})
    project.expect(feed, y=feed["x"][1:3, :3])
