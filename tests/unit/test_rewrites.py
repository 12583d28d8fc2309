"""Rewrites, for speed or for TensorRT's sake, must leave the result as it is."""

import functools
import io

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from integration.test_rewrites import ATTENTION
from support import assert_close, graph, normal

from pipeline.graph import cpu, edit, simplify
from pipeline.graph.rewrites import attention, stem, transformer
from pipeline.graph.rewrites.base import rewrite_named
from pipeline.precision import half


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


@settings(max_examples=20)
@given(st.sampled_from([1, 2, 4]), st.booleans(), st.integers(1, 3), st.integers(1, 6), st.booleans())
def test_one_matmul_gives_the_queries_keys_and_values(heads, biased, batch, length, is_one_row):
    def head(name, order):
        text = (
            f"{name}0 = MatMul(x, w{name}) {name}1 = Add({name}0, b{name})"
            if biased
            else f"{name}1 = MatMul(x, w{name})"
        )
        return f"{text} {name}2 = Reshape({name}1, split) {name} = Transpose<perm={order}>({name}2)"

    text = f"""(float[b, n, 8] x) => (float[c, {heads}, m, {8 // heads}] y) {{
        {head("q", [0, 2, 1, 3])} {head("k", [0, 2, 3, 1])} {head("v", [0, 2, 1, 3])}
        scores = MatMul(q, k) y = MatMul(scores, v) }}"""
    weights = {f"w{n}": normal(8, 8, seed=ord(n)) for n in "qkv"} | {f"b{n}": normal(8, seed=ord(n)) for n in "qkv"}
    split = np.array([1, -1, heads, 8 // heads] if is_one_row else [0, 0, -1, 8 // heads])
    proto, feed = graph(text, split=split, **weights), {"x": normal(batch, length, 8)}
    fused = transformer.FuseQkv().apply(ir.from_proto(proto)).model
    assert [node.op_type for node in fused.graph].count("MatMul") == 3
    assert_close(cpu.Runner(fused)(feed)["y"], cpu.Runner(ir.from_proto(proto))(feed)["y"], 1e-5)


@pytest.mark.parametrize(("rewrite", "most"), [(transformer.GeluWithSigmoid, 5e-5), (transformer.GeluWithTanh, 5e-4)])
@pytest.mark.parametrize(
    "body", ["y = Gelu(x)", "s = Div(x, root) e = Erf(s) p = Add(e, one) h = Mul(half, p) y = Mul(x, h)"]
)
def test_each_form_of_gelu_is_close_to_the_exact_one(rewrite, most, body):
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    proto = graph(f"(float[n] x) => (float[n] y) {{ {body} }}", 20, **numbers)
    feed, result = {"x": np.linspace(-300, 300, 60001, dtype=np.float32)}, rewrite().apply(ir.from_proto(proto))
    gap = abs(cpu.Runner(result.model)(feed)["y"] - cpu.Runner(ir.from_proto(proto))(feed)["y"]).max()
    assert most / 5 < gap < most and not rewrite().apply(result.model).modified


@settings(max_examples=20)
@given(*[st.lists(st.integers(1, 3), min_size=count, max_size=count) for count in (3, 4)], st.booleans())
def test_a_transposed_convolution_of_whole_blocks_becomes_a_convolution(block, sizes, biased):
    text = f"""(float[b, 3, d, h, w] x) => (float[b, 2, e, i, j] y) {{
        y = ConvTranspose<strides={block}>(x, k{", c" * biased}) }}"""
    proto, feed = graph(text, k=normal(3, 2, *block), c=normal(2)), {"x": normal(sizes[0], 3, *sizes[1:])}
    result = rewrite_named("conv-transpose-3d").apply(ir.from_proto(proto))
    assert result.changed == ["ConvTranspose_0"]
    assert_close(cpu.Runner(result.model)(feed)["y"], cpu.Runner(ir.from_proto(proto))(feed)["y"], 1e-5)


@settings(max_examples=20)
@given(st.lists(st.integers(2, 6), min_size=3, max_size=3), st.booleans(), st.sampled_from(["", "<strides=[2, 2]>"]))
def test_two_pointwise_convolutions_become_one(channels, biased, strides):
    text = f"""(float[2, {channels[0]}, 4, 4] x) => (float[2, {channels[2]}, h, w] y) {{
        m = Conv{strides}(x, a{", b" * biased}) y = Conv(m, c, d) }}"""
    weights = {"a": normal(*channels[1::-1], 1, 1), "b": normal(channels[1]), "c": normal(*channels[:0:-1], 1, 1)}
    proto, feed = graph(text, **weights, d=normal(channels[2], seed=1)), {"x": normal(2, channels[0], 4, 4)}
    merged = rewrite_named("conv-pairs").apply(ir.from_proto(proto)).model
    assert len(merged.graph) == (2 if strides else 1)
    assert_close(cpu.Runner(merged)(feed)["y"], cpu.Runner(ir.from_proto(proto))(feed)["y"], 1e-5)


@settings(max_examples=20)
@given(st.lists(st.integers(1, 3), min_size=2, max_size=3), st.integers(1, 3), st.booleans())
def test_heads_are_merged_before_the_tokens_become_a_grid(grid, batch, in_three_axes):
    tokens, order = int(np.prod(grid)), [0, *range(2, len(grid) + 2), 1, len(grid) + 2]
    text = f"""(float[batch, 2, {tokens}, 4] x) => (float[] y) {{
        r = Reshape(x, rows) m = MatMul(r, w) g = Reshape(m, grid) y = Transpose<perm={order}>(g) }}"""
    proto = graph(text, rows=[-1, *[2] * (not in_three_axes), tokens, 4], w=normal(4, 5), grid=[-1, 2, *grid, 5])
    feed, result = {"x": normal(batch, 2, tokens, 4)}, rewrite_named("grid-heads").apply(ir.from_proto(proto))
    (transpose,) = (node for node in result.model.graph if node.op_type == "Transpose")
    assert list(transpose.attributes.get_ints("perm")) == [0, 2, 1, 3]
    got, want = (cpu.Runner(model)(feed)["y"] for model in (result.model, ir.from_proto(proto)))
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("kept", [{"MatMul_0"}, {"Reshape_1"}, {"Transpose_2"}, {"Reshape_1", "Transpose_2"}])
def test_heads_are_merged_first_whichever_nodes_stay_in_fp32(kept):
    text = """(float[1, 2, 6, 4] x) => (float[1, 2, 3, 2, 5] y) {
        m = MatMul(x, w) g = Reshape(m, grid) y = Transpose<perm=[0, 2, 3, 1, 4]>(g) }"""
    model, feed = ir.from_proto(graph(text, w=normal(4, 5), grid=[1, 2, 2, 3, 5])), {"x": normal(1, 2, 6, 4)}
    for number, node in enumerate(model.graph):
        node.name = f"{node.op_type}_{number}"
    edit.infer_types(model)
    half.ConvertToHalf("fp16", kept).apply(model)
    want = cpu.faithful_runner(model.clone())(feed)["y"]
    assert rewrite_named("grid-heads").apply(model).changed == ["Transpose_2"]
    assert_close(cpu.faithful_runner(model)(feed)["y"], want, 1e-3)


def test_heads_are_not_merged_through_a_cast_that_changes_values():
    text = """(float[1, 2, 6, 4] x) => (float[1, 2, 3, 2, 5] y) {
        m = MatMul(x, w) i = Cast<to=6>(m) g = Reshape(i, grid) f = Cast<to=1>(g)
        y = Transpose<perm=[0, 2, 3, 1, 4]>(f) }"""
    model = ir.from_proto(graph(text, w=normal(4, 5), grid=[1, 2, 2, 3, 5]))
    assert not rewrite_named("grid-heads").apply(model).changed


@settings(max_examples=20)
@given(
    st.sampled_from(["v, y = TopK(s, k)", "y = ArgMax<axis=1>(s)", "y = ArgMin<axis=-1, keepdims=0>(s)"]),
    st.sampled_from(["r = Reshape(x, rows)", "r = ReduceMean<axes=[1], keepdims=0>(x)"]),
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
)
def test_a_router_ranks_the_tokens_of_a_batch_in_three_axes(ranking, rows, sizes):
    text = f"(float[batch, n, 8] x) => (int64[] y) {{ {rows} m = MatMul(r, w) s = Softmax(m) {ranking} }}"
    proto, feed = graph(text, rows=[-1, 8], w=normal(8, 4), k=[2]), {"x": normal(*sizes, 8)}
    result = rewrite_named("routers").apply(ir.from_proto(proto))
    assert len(result.changed) == ("Reshape" in rows)
    got, want = (cpu.Runner(model)(feed)["y"] for model in (result.model, ir.from_proto(proto)))
    np.testing.assert_array_equal(got, want, strict=True)


@given(
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    st.sampled_from(["y, h", '"", h']),
    st.sampled_from([("", "", 1), ("", ", bias, lengths, first", 1), (", linear_before_reset=1", "", 0)]),
    st.integers(1, 9),
    st.tuples(st.integers(1, 4), st.integers(1, 3)),
)
def test_a_small_gru_is_widened(direction, results, form, units, sizes):
    (option, more, changes), sides = form, 1 + (direction == "bidirectional")
    text = f"""(float[n, batch, 2] x) => ({"float[] y, " * ("y" in results)}float[] h) {{
        {results} = GRU<hidden_size={units}, direction="{direction}"{option}>(x, w, r{more}) }}"""
    weights = {"w": normal(sides, 3 * units, 2), "r": normal(sides, 3 * units, units), "bias": normal(sides, 6 * units)}
    weights |= {"first": normal(sides, sizes[1], units), "lengths": np.int32([sizes[0], 1, 1][: sizes[1]])}
    proto, feed = graph(text, **weights), {"x": normal(*sizes, 2)}
    result = rewrite_named("small-gru").apply(ir.from_proto(proto))
    assert len(result.changed) == changes * (units < 8)
    got, want = (cpu.Runner(model)(feed) for model in (result.model, ir.from_proto(proto)))
    for name in want:
        np.testing.assert_allclose(got[name], want[name], atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("batch", "rows", "columns", "axes", "term", "changes"),
    [
        (2, 32, 40, (3, 2), "MatMul(q, w)", 1),
        ("n", 64, 64, (-1, -2), 'Einsum<equation="bqc,ck->bqk">(q, w)', 1),
        (2, 32, 32, (2, 3), "MatMul(q, w)", 0),
        (2, 14, 14, (3, 2), "MatMul(q, w)", 0),
        (2, 32, 32, (3, 2), "Log(q)", 0),
    ],
)
def test_a_large_grids_bias_becomes_a_matmul_with_the_very_same_sums(batch, rows, columns, axes, term, changes):
    text = f"""(float16[{batch}, 3, 32] q) => (float16[] y) {{
        by_row = MatMul(q, h) by_column = {term} a = Unsqueeze(by_row, one) b = Unsqueeze(by_column, other)
        y = Add(a, b) }}"""
    weights = {"h": np.float16(normal(32, rows)), "w": np.float16(normal(32, columns, seed=1))}
    proto = graph(text, 18, one=np.int64(axes[:1]), other=np.int64(axes[1:]), **weights)
    result, feed = rewrite_named("grid-bias").apply(ir.from_proto(proto)), {"q": np.float16(normal(2, 3, 32).clip(0))}
    got, want = (cpu.faithful_runner(model)(feed)["y"] for model in (result.model, ir.from_proto(proto)))
    assert len(result.changed) == changes
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("shape", "scale", "opset", "changes"),
    [([0, 2, -1], 1, 18, 1), ([0, 2, -1], 2, 18, 0), ([0, 2, 3, -1], 1, 18, 0), ([0, 2, -1], 1, 16, 0)],
)
def test_only_a_group_norm_is_expanded(shape, scale, opset, changes):
    text = """(float16[2, 4, 3, 3] x) => (float16[] y) {
        groups = Reshape(x, shape) y = InstanceNormalization<epsilon=0.5>(groups, scale, bias) }"""
    proto = graph(text, opset, shape=np.int64(shape), scale=np.float16([scale] * 2), bias=np.float16([0, 0]))
    result, feed = rewrite_named("group-norm").apply(ir.from_proto(proto)), {"x": np.float16(normal(2, 4, 3, 3))}
    got, want = (cpu.faithful_runner(model)(feed)["y"] for model in (result.model, ir.from_proto(proto)))
    assert len(result.changed) == changes
    np.testing.assert_allclose(got, want, atol=2e-3)


@pytest.mark.parametrize(("spread", "offset"), [(1, 0), (1, 4), (1, 50), (5000, 0), (0.01, 0), (0, 3)])
@pytest.mark.parametrize(
    ("axes", "shape", "grouped", "is_by_channel"),
    [
        ("n, 6, h, w", (3, 6, 5, 4), [0, 2, -1], True),
        ("3, 6, 20", (3, 6, 20), [3, 2, 60], True),
        ("n, c, 20", (3, 6, 20), [0, 2, -1], False),
        ("3, 5, 20", (3, 5, 20), [0, 2, -1], False),
        ("3, 6, 20", (3, 6, 20), [6, 2, -1], False),
    ],
)
def test_a_group_norm_keeps_its_result_for_small_and_large_values(axes, shape, grouped, is_by_channel, spread, offset):
    text = f"""(float16[{axes}] x) => (float16[] y) {{
        groups = Reshape(x, shape) y = InstanceNormalization(groups, scale, bias) }}"""
    proto = graph(text, 18, shape=np.int64(grouped), scale=np.float16([1, 1]), bias=np.float16([0, 0]))
    model, x = (
        rewrite_named("group-norm").apply(ir.from_proto(proto)).model,
        np.float16(normal(*shape) * spread + offset),
    )
    assert any(node.op_type == "LayerNormalization" for node in model.graph) != is_by_channel
    groups = np.float64(x).reshape(grouped[0] or len(x), 2, -1)
    want = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    np.testing.assert_allclose(cpu.faithful_runner(model)({"x": x})["y"], want, atol=4e-3)


@pytest.mark.parametrize(("opset", "changes"), [(10, 0), (11, 1)])
def test_a_small_gru_is_widened_only_in_an_opset_that_has_the_form_of_pad_for_it(opset, changes):
    text = "(float[3, 1, 2] x) => (float[] y) { y = GRU<hidden_size=5>(x, w, r) }"
    model = ir.from_proto(graph(text, opset, w=normal(1, 15, 2), r=normal(1, 15, 5)))
    assert len(rewrite_named("small-gru").apply(model).changed) == changes


@settings(max_examples=60)
@given(
    st.sampled_from([(11, ""), (16, ""), (18, "half_pixel"), (18, "output_half_pixel")]),
    st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 3)),
    st.tuples(st.integers(1, 3), st.just(2), st.integers(1, 9), st.integers(1, 9)),
    st.integers(0, 6),
    st.integers(0, 99),
)
def test_roi_align_as_a_gather(version, sizes, shape, count, seed):
    """Some boxes reach beyond the map, and some are smaller than a pixel."""
    options = "output_height={}, output_width={}, sampling_ratio={}, spatial_scale=0.5".format(*sizes)
    options += f', coordinate_transformation_mode="{version[1]}"' * bool(version[1])
    text = f"""(float[batch, 2, h, w] x, float[n, 4] boxes, int64[n] images) => (float[] y) {{
        y = RoiAlign<{options}>(x, boxes, images) }}"""
    proto, draw = graph(text, version[0]), np.random.default_rng(seed)
    starts = draw.uniform(-5, 2 * max(shape), (count, 2))
    boxes = np.hstack([starts, starts + draw.exponential(6, (count, 2))]).astype(np.float32)
    feed = {"x": normal(*shape), "boxes": boxes, "images": draw.integers(0, shape[0], count)}
    result = rewrite_named("roi-align").apply(ir.from_proto(proto))
    assert result.changed == ["RoiAlign_0"]
    got, want = (cpu.Runner(model)(feed)["y"] for model in (result.model, ir.from_proto(proto)))
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5, strict=True)


class Pyramid(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = torchvision.ops.MultiScaleRoIAlign(["0", "1", "2"], 3, 2, canonical_scale=64)

    def forward(self, x, boxes):
        return self.pool({str(n): x[..., :: 2**n, :: 2**n] for n in range(3)}, [boxes], [(128, 128)])


@functools.cache
def simplified_pyramid():
    given, options = (torch.zeros(1, 2, 32, 32), torch.ones(5, 4)), {"input_names": ["x", "boxes"], "dynamo": False}
    torch.onnx.export(Pyramid(), given, file := io.BytesIO(), dynamic_axes={"boxes": [0]}, **options)
    simplify.prepare(model := ir.from_proto(onnx.load_from_string(file.getvalue())))
    return ir.to_proto(simplify.simplified(model))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=15)
@given(st.lists(st.sampled_from([8, 40, 90]), min_size=1, max_size=6), st.integers(0, 99))
def test_each_box_keeps_the_features_of_its_own_level(sides, seed):
    """Each of the three sizes belongs to one level."""
    starts = np.random.default_rng(seed).uniform(0, 30, (len(sides), 2))
    feed = {"x": normal(1, 2, 32, 32), "boxes": np.hstack([starts, starts + np.c_[sides]]).astype(np.float32)}
    model = ir.from_proto(simplified_pyramid())
    assert len(rewrite_named("roi-levels").apply(model).changed) == 3
    assert "NonZero" not in {node.op_type for node in model.graph}
    (got,) = cpu.Runner(model)(feed).values()
    np.testing.assert_allclose(got, Pyramid()(*map(torch.from_numpy, feed.values())).numpy(), atol=1e-5, strict=True)
