"""Rewrites, for speed or for TensorRT's sake, must leave the result as it is."""

import numpy as np
import onnx_ir as ir
from hypothesis import given, settings
from hypothesis import strategies as st
from integration.test_rewrites import ATTENTION
from support import assert_close, graph, normal

from pipeline.graph import attention, cpu, stem


def test_the_nan_guard_moves_behind_the_product():
    proto = graph(ATTENTION, zero=np.float32(0), lowest=np.float32("-inf"))
    feed = {"x": normal(2, 4, 8), "seen": np.tril(np.ones((2, 4, 4), bool), -1)}  # each first row sees nothing
    want, model = cpu.Runner(ir.from_proto(proto))(feed)["y"], ir.from_proto(proto)
    attention.MoveNanGuards().apply(model)
    assert [node.op_type for node in model.graph][4:] == ["Softmax", "MatMul", "IsNaN", "Where", "Neg"]
    assert np.array_equal(cpu.Runner(model)(feed)["y"], want)


def test_a_huge_constant_that_reaches_an_output_is_no_mask():
    model = ir.from_proto(graph("(float[4] x) => (float[4] y) { y = Add(x, low) }", low=np.float32(-1e9)))
    attention.ClampMaskConstants().apply(model)
    assert model.graph.initializers["low"].const_value.numpy() == -1e9


@settings(max_examples=40)
@given(
    st.integers(1, 4),
    st.sampled_from([2, 4]),
    st.lists(st.integers(1, 7), min_size=2, max_size=2),
    st.lists(st.integers(0, 3), min_size=4, max_size=4),
)
def test_each_form_of_the_first_convolution_gives_the_same_result(channels, stride, taps, pads):
    text = (
        f"(float[batch, {channels}, 16, 12] x) => (float[batch, 5, h, w] y) "
        f"{{ y = Conv<strides={[stride] * 2}, pads={pads}>(x, k) }}"
    )
    proto, feed = graph(text, k=normal(5, channels, *taps)), {"x": normal(2, channels, 16, 12)}
    want = cpu.Runner(ir.from_proto(proto))(feed)["y"]
    for rewrite in (stem.SpaceToDepth(), stem.PadChannels()):
        result = rewrite.apply(ir.from_proto(proto))
        assert result.changed == ["Conv_0"]
        assert result.model.graph.node("Conv_0").inputs[1].shape[1] % 8 == 0
        assert_close(cpu.Runner(result.model)(feed)["y"], want, 1e-5)
