"""The pass that converts a graph to fp16 or bf16."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, graph, normal

from pipeline.graph import cpu, edit, upcast
from pipeline.precision import activation_ranges, overflow
from pipeline.precision.half import ConvertToHalf


def typed(proto):
    edit.infer_types(model := ir.from_proto(proto))
    return model


def converted(proto, *arguments, **options):
    (to_half := ConvertToHalf(*arguments, **options)).apply(model := typed(proto))
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return model, to_half.unable


def in_half(model):
    return {node.name for node in model.graph if upcast.is_half(node)}


STEPS = ["Tanh({0})", "Add({0}, {1})", "MatMul({0}, w)", "Mul({0}, k)", "Max({0}, {1}, k)", "Cast<to=1>({0})"]


@settings(max_examples=40)
@given(st.data(), st.sampled_from(["fp16", "bf16"]))
def test_any_graph_stays_valid_and_right_with_any_nodes_kept(data, precision):
    values, lines = ["x"], []
    for number in range(data.draw(st.integers(1, 8))):
        step = data.draw(st.sampled_from(STEPS)).format(values[-1], data.draw(st.sampled_from(values)))
        lines.append(f"v{number} = {step}")
        values.append(f"v{number}")
    ends = list(dict.fromkeys([values[-1], data.draw(st.sampled_from(values[1:]))]))
    text = f"(float[n, 8] x) => ({', '.join(f'float[n, 8] {end}' for end in ends)}) {{ {' '.join(lines)} }}"
    proto, feed = graph(text, opset=22, w=normal(8, 8) / 3, k=np.float32(0.7)), {"x": normal(4, 8)}
    names = {node.name for node in proto.graph.node if node.op_type != "Cast"}
    keep = frozenset(name for name in sorted(names) if data.draw(st.booleans()))
    half_io = precision == "fp16" and data.draw(st.booleans())
    want, (model, unable) = cpu.Runner(ir.from_proto(proto))(feed), converted(proto, precision, keep, half_io)
    assert (in_half(model), unable) == (names - keep, {})
    assert {v.dtype for v in (*model.graph.inputs, *model.graph.outputs)} == {ir.DataType(10 if half_io else 1)}
    got = cpu.faithful_runner(model)(feed)
    assert list(got) == ends
    for name in ends:
        assert_close(got[name], want[name], 1e-6 if keep == names and not half_io else 0.03)


def test_sizes_are_computed_in_float32():
    text = """(float[1, 1, n] x) => (float[1, 1, m] y) {
        s = Shape(x) f = Cast<to=1>(s) g = Mul(f, gain) size = Cast<to=7>(g) y = Resize(x, "", "", size) }"""
    model, _ = converted(graph(text.replace('""', ""), gain=np.float32([1, 1, 1])), "fp16")
    assert in_half(model) == {"Resize_4"}
    assert cpu.faithful_runner(model)({"x": normal(1, 1, 2049)})["y"].shape == (1, 1, 2049)


def test_a_custom_operator_is_converted_with_its_neighbours():
    proto = graph("(float[4] x) => (float[4] y) <float[4] b> { a = Relu(x) b = mine.Twice(a) y = Neg(b) }")
    proto.opset_import.append(onnx.helper.make_opsetid("mine", 1))
    model, unable = converted(proto, "fp16")
    assert (in_half(model), unable) == ({"Relu_0", "Twice_1", "Neg_2"}, {})


def test_an_epsilon_does_not_become_zero_nor_a_large_weight_infinite():
    text = "(float[2] x) => (float[2] y, float[2] z) { y = Add(x, tiny) z = Max(x, big) }"
    model, _ = converted(graph(text, tiny=np.float32(1e-12), big=np.float32([1e9, -np.inf])), "fp16")
    got = cpu.faithful_runner(model)({"x": np.zeros(2, np.float32)})
    assert got["y"].min() > 0 and got["z"].tolist() == [65504, 0]


@pytest.mark.parametrize("low", [-3e4, -np.inf])
def test_ranges_are_the_largest_finite_magnitudes(low):
    model = typed(graph("(float[3] x) => (float[3] y) { m = Add(x, mask) y = Exp(m) }", mask=np.float32([0, 0, low])))
    peaks = activation_ranges.measure(model, lambda: [{"x": np.float32([1, -2, 0])}, {"x": np.float32([3, 0, 0])}])
    finite = np.isfinite(low)
    assert peaks == pytest.approx({"x": 3, "mask": 3e4 * finite, "m": 3e4 if finite else 3, "y": np.exp(3)})
    assert list(overflow.beyond_fp16(model, peaks)) == ["Add_0", "Exp_1"] * int(finite)
