"""The rewrites that TensorRT 8.6 needs, against ONNX Runtime."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import graph, normal

from pipeline import backends
from pipeline.building import parser
from pipeline.graph import cpu, edit, upcast
from pipeline.graph.rewrites.base import rewrite_named
from pipeline.precision.half import ConvertToHalf

NEEDS = backends.named("tensorrt").parser("8.6.1")
CONSTANTS = {
    "last": np.int64([-1]),
    "none": np.int64([]),
    "pads": np.int64([1, 2]),
    "sizes": np.int64([7]),
    "twice": np.float32([2]),
    "gain": normal(4),
    "shift": normal(4, seed=1),
    "step": np.float32(0.1),
    "steps": np.float32([0.1, 0.2, 0.3, 0.4]),
    "grid": np.tanh(normal(2, 3, 3, 2)),
}


def adapted(body, opset):
    used = {name: array for name, array in CONSTANTS.items() if name in body}
    proto = graph(f"(float[2, 4, h, w] x) => (float y) {{ {body} }}", opset, **used)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    edit.infer_types(model := ir.from_proto(proto))
    before = cpu.Runner(model.clone())
    changed = [name for rewrite in NEEDS.rewrites for name in rewrite_named(rewrite).apply(model).changed]
    return before, model, changed


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = ReduceMean<keepdims=0>(x, last)", 18),
        ("y = ReduceL2(x, none)", 18),
        ("y = ReduceMax<noop_with_empty_axes=1>(x, none)", 18),
        ("a, y = Split<axis=-1, num_outputs=2>(x)", 18),
        ("a, y = Split<axis=1, num_outputs=2>(x)", 18),
        ("y = Pad(x, pads, , last)", 18),
        ("y = Resize<axes=[2]>(x, , , sizes)", 19),
        ("y = Resize<axes=[3]>(x, , twice)", 19),
        ('y = GridSample<mode="cubic">(x, grid)', 20),
        ("y = Gelu(x)", 20),
        ("y = Mish(x)", 18),
        ("y = GroupNormalization<num_groups=2>(x, gain, shift)", 21),
        ("t = Transpose<perm=[0, 2, 3, 1]>(x) y = RMSNormalization(t, gain)", 23),
        ("y = Attention(x, x, x)", 23),
        ('y, "", "", scores = Attention(x, x, x)', 23),
        ("t = Transpose<perm=[0, 2, 3, 1]>(x) y = LayerNormalization(t, gain)", 17),
        ("s = Shape<start=1, end=-1>(x) y = Cast<to=1>(s)", 17),
        ("q = QuantizeLinear<output_dtype=3>(x, steps) y = DequantizeLinear(q, steps)", 21),
    ],
)
def test_a_lowered_graph_is_valid_at_opset_17_and_gives_the_same(body, opset):
    before, model, changed = adapted(body, opset)
    assert changed and model.opset_imports[""] == 17
    assert not any(parser._misread(NEEDS, node) for node in model.graph)
    for node in ir.to_proto(model).graph.node:
        assert {a.name for a in node.attribute} <= onnx.defs.get_schema(node.op_type, 17).attributes.keys()
    after = cpu.Runner(model)

    @settings(max_examples=8)
    @given(st.integers(2, 9), st.integers(2, 9))
    def check(height, width):
        feed = {"x": normal(2, 4, height, width)}
        np.testing.assert_allclose(after(feed)["y"], before(feed)["y"], rtol=1e-4, atol=1e-5, strict=True)

    check()


@pytest.mark.parametrize(
    ("body", "ignored"),
    [
        ('y = Resize<antialias=1, axes=[3], mode="linear">(x, , twice)', "antialias"),
        ("y = AveragePool<kernel_shape=[2, 2], dilations=[2, 2]>(x)", "dilations"),
        ('i = Cast<to=7>(x) y = ScatterElements<reduction="add">(x, i, x)', "reduction"),
        ("s = Shape<start=3>(x) y = ReduceMean(x, s)", "axes"),
    ],
)
def test_what_the_parser_would_ignore_is_refused(body, ignored):
    (fault,) = filter(None, (parser._misread(NEEDS, node) for node in adapted(body, 19)[1].graph))
    assert f"its `{ignored}` would be ignored" in fault


@pytest.mark.parametrize("half_io", [False, True])
@given(kept=st.sets(st.sampled_from(["MatMul_0", "Relu_1", "MatMul_2", "Add_3"])))
@settings(max_examples=16)
def test_a_graph_for_weak_typing_is_float32_inside_and_names_what_was_kept(half_io, kept):
    text = "(float[n, 4] x) => (float[n, 4] y) { a = MatMul(x, w) b = Relu(a) c = MatMul(b, w) y = Add(c, x) }"
    edit.infer_types(model := ir.from_proto(graph(text, w=normal(4, 4))))
    want = cpu.Runner(model.clone())(feed := {"x": normal(3, 4)})["y"]
    ConvertToHalf("fp16", kept, half_io).apply(model)
    was_mixed = (to_float := upcast.UpcastGraph()).apply(model).modified
    assert was_mixed == (half_io or len(kept) < 4)
    assert {node.name for node in model.graph if node.outputs[0].name in to_float.kept} == (
        kept if was_mixed else set()
    )
    assert sum(node.op_type == "Cast" for node in model.graph) == 2 * half_io
    assert {node.outputs[0].dtype for node in model.graph if node.op_type != "Cast"} == {ir.DataType.FLOAT}
    got = cpu.Runner(model)(feed)["y"]
    assert got.dtype == (np.float16 if half_io else np.float32)
    np.testing.assert_allclose(got, want, atol=0.02)
