"""Each rewrite on seeded random nodes, against ONNX Runtime's own operators."""

import functools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from ort_quantizer import quantize
from support import graph, normal

from pipeline import registry
from pipeline.graph import cpu, known_issues, simplify
from pipeline.graph.rewrites.base import rewrite_named

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
sizes, seeds = st.integers(1, 4), st.integers(0, 99)


def model_of(body, feed, opset=18, outputs="y", fixed=(), **weights):
    """The inputs have a dynamic batch, but for those in `fixed`."""
    proto = graph(f"() => ({', '.join(f'float {name}' for name in outputs.split())}) {{ {body} }}", opset, **weights)
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    for name, array in feed.items():
        shape = array.shape if name in fixed else (f"{name}_rows", *array.shape[1:])
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, shape))
    for output in proto.graph.output:
        output.ClearField("type")
    return proto


# These have only a batch to be empty, and an engine takes no empty batch.
OF_BATCHES = ("ort-fused", "quantized", "functions", "deform-conv", "col2im", "einsum", "rnn-layout")


def check_extremes(original, rewritten, feed, rewrite, limit):
    """An infinity must spoil no result that was finite, and an input may be empty."""
    floats = [name for name, array in feed.items() if array.dtype.kind == "f" and array.size]
    # An infinite scale gives no defined integers, and `functions` inserts ONNX's own definitions as they are.
    floats = [] if rewrite in ("quantized", "functions") else floats
    emptied = [name for name in feed if rewrite not in OF_BATCHES and (rewrite != "scatter" or name != "x")]
    feeds = [feed | {name: feed[name].copy()} for name in floats]
    for name, own in zip(floats, feeds, strict=True):
        own[name].flat[0] = -np.inf
    for own in (*feeds, feed | {name: feed[name][:0] for name in emptied}):
        try:
            with np.errstate(all="ignore"):
                wanted = original(own)
        except Exception:  # the operator itself does not take this
            continue
        for got, want in zip(rewritten(own).values(), wanted, strict=True):
            assert got.shape == want.shape
            is_finite = np.isfinite(want)
            np.testing.assert_allclose(
                got[is_finite], want[is_finite], atol=limit * np.abs(want[is_finite]).max(initial=1)
            )


def check(rewrite, proto, feed, gone, limit=1e-4, evaluator=False):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    original = (
        ReferenceEvaluator(proto) if evaluator else onnxruntime.InferenceSession(proto.SerializeToString(), options)
    )
    wanted = original.run(None, feed)
    simplify.prepare(model := ir.from_proto(proto))
    assert rewrite in simplify.lower(model)
    assert not {node.op_type for node in model.graph.all_nodes()} & set(gone.split())
    assert not {node.domain for node in model.graph.all_nodes()} - {""}
    assert not known_issues.find(model)
    check_extremes(functools.partial(original.run, None), run := cpu.Runner(model), feed, rewrite, limit)
    for got, want in zip(run(feed).values(), wanted, strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_allclose(
            got, want, rtol=0, atol=limit * max(1, np.abs(want).max()) * (want.dtype.kind == "f"), strict=True
        )


def test_every_registered_rewrite_exists():
    assert len({type(rewrite_named(name)) for name in registry.REWRITES}) == len(registry.REWRITES)


FUSED = [
    "y = com.microsoft.Gelu(x)",
    "y = com.microsoft.BiasGelu(x, bias)",
    "y = com.microsoft.FastGelu(x, bias)",
    "y = com.microsoft.QuickGelu<alpha=1.5>(x)",
    "y = com.microsoft.SkipLayerNormalization<epsilon=0.01>(x, x, gain, bias, gain)",
    'n, "", "", s = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.01>(x, x, gain, bias) y = Add(n, s)',
    "y = SimplifiedLayerNormalization<epsilon=0.01>(x, gain)",
    "y = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(x, x)",
    'f = Flatten<axis=2>(x) y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.2>(f, packed)',
    "t = Transpose<perm=[0, 2, 1]>(x) "
    'y = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 0.5]>(t, kernel)',
    "y = com.microsoft.Attention<num_heads=2>(x, packed, biases, mask)",
    "y = com.microsoft.Attention<num_heads=4, unidirectional=1>(x, packed, biases, lengths)",
    "y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, biases, mask)",
    "y, n = com.microsoft.EmbedLayerNormalization<epsilon=0.01>(mask, mask, table, table, table, gain, bias, mask)",
]


@pytest.mark.parametrize("body", FUSED)
@settings(quick, max_examples=4)
@given(sizes, st.integers(1, 6), st.sampled_from([13, 17, 18]), seeds)
def test_ort_fused(body, rows, length, opset, seed):
    lengths = np.random.default_rng(seed).integers(1, length + 1, rows, np.int32)
    feed = {
        "x": normal(rows, length, 8, seed=seed),
        "lengths": lengths,
        "mask": np.int32(np.arange(length) < lengths[:, None]),
    }
    weights = {
        "gain": normal(8),
        "bias": normal(8, seed=1),
        "packed": normal(8, 24) / 3,
        "biases": normal(24),
        "kernel": normal(3, 8, 1),
        "table": normal(6, 8),
    }
    check("ort-fused", model_of(body, feed, opset, **weights), feed, "SimplifiedLayerNormalization")


@pytest.mark.parametrize("seed", range(3))
def test_a_transformer_that_is_fused_and_then_quantized(tmp_path, seed):
    body = """e, n = com.microsoft.EmbedLayerNormalization<epsilon=0.01>(ids, ids, table, table, table, gain, bias, ids)
        y = com.microsoft.Attention<num_heads=2>(e, packed, biases, n)"""
    weights = {"gain": normal(8), "bias": normal(8, seed=1), "table": normal(6, 8, seed=seed)}
    feed = {"ids": np.int32([[1, 1, 1, 0], [1, 1, 0, 0]])}
    proto = model_of(body, feed, packed=normal(8, 24) / 3, biases=normal(24), **weights)
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(proto, tmp_path / "m.onnx")
    quantize(tmp_path / "m.onnx", extra_options={"DefaultTensorType": 1})
    assert "QAttention" in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
    check("quantized", onnx.load(tmp_path / "m.onnx"), feed, "DynamicQuantizeLinear")


QUANTIZERS = {
    "default": {},
    "uint8": {"activation_type": quantization.QuantType.QUInt8},
    "by channel": {"activation_type": quantization.QuantType.QUInt8, "per_channel": True},
    "operators": {
        "activation_type": quantization.QuantType.QUInt8,
        "weight_type": quantization.QuantType.QUInt8,
        "quant_format": quantization.QuantFormat.QOperator,
    },
    "symmetric": {"extra_options": {"ActivationSymmetric": True}},
    "dynamic": {},
}


@pytest.mark.parametrize("kind", QUANTIZERS)
@pytest.mark.parametrize("seed", range(3))
def test_what_onnx_runtimes_quantizers_write(tmp_path, kind, seed):
    body = """c = Conv<pads=[1, 1, 1, 1]>(x, w, b) s = Sigmoid(c) m = Mul(c, s) j = Concat<axis=1>(m, x)
        p = MaxPool<kernel_shape=[2, 2]>(j)
        g = GlobalAveragePool(p) f = Flatten(g) d = Gemm(f, v, b) y = MatMul(d, u)"""
    weights = {"w": normal(4, 4, 3, 3, seed=seed) / 6, "b": normal(4), "v": normal(8, 4, seed=seed), "u": normal(4, 3)}
    onnx.save(graph(f"(float[n, 4, 5, 5] x) => (float[n, 3] y) {{ {body} }}", **weights), source := tmp_path / "a.onnx")
    feed = {"x": normal(6, 4, 5, 5, seed=seed)}

    quantize(source, None if kind == "dynamic" else feed, **QUANTIZERS[kind])
    gone = "QuantizeLinear DequantizeLinear QLinearConv QLinearMatMul ConvInteger MatMulInteger DynamicQuantizeLinear"
    rewrite, gone = ("int32-bias", "") if kind == "symmetric" else ("quantized", gone)
    check(rewrite, onnx.load(source), feed, gone)


@quick
@given(st.lists(st.integers(-1, 1), max_size=3), st.booleans(), st.sampled_from([1, 2, [1, 3]]), st.integers(-2, 1))
def test_sequences(places, stacked, split, at):
    inserts = "".join(f"s{n + 1} = SequenceInsert(s{n}, piece, p{n}) " for n in range(len(places)))
    body = f"""s0 = SplitToSequence<axis=1>(x, split) one = SequenceAt(s0, at) piece = Tanh(one) {inserts}
        y = ConcatFromSequence<axis=1, new_axis={int(stacked and isinstance(split, int))}>(s{len(places)})"""
    weights = {f"p{n}": np.int64(place) for n, place in enumerate(places)}
    feed = {"x": normal(3, 4)}
    proto = model_of(body, feed, split=np.int64(split), at=np.int64(at), **weights)
    check("sequences", proto, feed, "SplitToSequence SequenceAt SequenceInsert ConcatFromSequence")


@quick
@given(
    st.sampled_from(["add", "mul", "max", "min"]),
    st.integers(-3, 2),
    sizes,
    st.sampled_from([np.float32, np.int64]),
    seeds,
)
def test_scatter_elements(reduction, axis, count, dtype, seed):
    shape = [3, 2, 4]
    data, size, shape[axis] = dtype(normal(*shape) * 5), shape[axis], count
    feed = {
        "x": data,
        "at": np.random.default_rng(seed).integers(-size, size, shape),
        "new": dtype(normal(*shape, seed=seed) * 5),
    }
    body = f'y = ScatterElements<axis={axis}, reduction="{reduction}">(x, at, new)'
    check("scatter", model_of(body, feed), feed, "ScatterElements")


@quick
@given(st.sampled_from(["add", "mul", "max", "min"]), st.integers(1, 3), st.lists(sizes, min_size=1, max_size=2), seeds)
def test_scatter_nd(reduction, depth, counts, seed):
    at = np.random.default_rng(seed).integers(-2, 2, (*counts, depth))
    feed = {"x": normal(3, 2, 4), "at": at, "new": normal(*counts, *(3, 2, 4)[depth:], seed=seed)}
    check("scatter", model_of(f'y = ScatterND<reduction="{reduction}">(x, at, new)', feed), feed, "ScatterND")


def test_scatter_nd_keeps_infinities_and_nan_in_their_own_places():
    new = np.float32([[-np.inf, 1], [2, np.inf], [np.nan, -np.inf], [3, 4]])
    feed = {"x": normal(4, 2), "at": np.int64([[0], [1], [1], [2]]), "new": new}
    proto = model_of('y = ScatterND<reduction="add">(x, at, new)', feed)
    (want,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)
    simplify.prepare(model := ir.from_proto(proto))
    assert "scatter" in simplify.lower(model)
    np.testing.assert_allclose(cpu.Runner(model)(feed)["y"], want, rtol=1e-6)


@quick
@given(
    st.integers(1, 2),
    st.integers(2, 9),
    st.sampled_from([(1, 0, 0), (1, 1, 0), (2, 0, 0), (2, 0, 1)]),
    st.none() | st.integers(2, 12),
)
def test_dft(axis, size, form, length):
    parts, onesided, inverse = form
    feed = {"x": normal(2, size, size + 1, parts)}
    body = f"y = DFT<axis={axis}, onesided={onesided}, inverse={inverse}>(x{', length' * bool(length)})"
    check("dft", model_of(body, feed, 17, length=np.int64(length or 1)), feed, "DFT")


pairs = st.tuples(st.integers(1, 2), st.integers(1, 3)).map(list)
paddings = st.lists(st.integers(0, 2), min_size=4, max_size=4)


@quick
@given(pairs, pairs, pairs, paddings)
def test_col2im(block, strides, dilations, pads):
    image = np.int64([7, 9])
    blocks = (image + pads[:2] + pads[2:] - np.multiply(dilations, np.subtract(block, 1)) - 1) // strides + 1
    feed = {"x": normal(2, 2 * np.prod(block), blocks.prod())}
    body = f"y = Col2Im<strides={strides}, dilations={dilations}, pads={pads}>(x, image, block)"
    check("col2im", model_of(body, feed, image=image, block=np.int64(block)), feed, "Col2Im")


@quick
@given(pairs, pairs, pairs, paddings, st.integers(1, 2), st.integers(1, 2), st.booleans())
def test_deform_conv(kernel, strides, dilations, pads, group, offset_group, masked):
    size = (np.int64([7, 9]) + pads[:2] + pads[2:] - np.multiply(dilations, np.subtract(kernel, 1)) - 1) // strides + 1
    places = offset_group * np.prod(kernel)
    feed = {"x": normal(2, 4, 7, 9), "offsets": 2 * normal(2, 2 * places, *size), "mask": normal(2, places, *size)}
    options = f"{strides=}, {dilations=}, {pads=}, {group=}, {offset_group=}"
    body = f"y = DeformConv<{options}>(x, w, offsets, b{', mask' * masked})"
    proto = model_of(body, feed, 19, w=normal(6, 4 // group, *kernel), b=normal(6))
    check("deform-conv", proto, feed, "DeformConv", evaluator=True)


@quick
@given(st.sampled_from(["linear", "cubic"]), st.integers(2, 12), st.integers(2, 12), st.booleans())
def test_antialias(mode, height, width, by_scales):
    assume((height, width) != (8, 9))
    feed = {"x": normal(2, 3, 8, 9)}
    to = np.float32([height / 8, (width + 0.01) / 9]) if by_scales else np.int64([height, width])
    body = f'y = Resize<antialias=1, mode="{mode}", axes=[2, 3]>(x, , {", " * (not by_scales)}to)'
    check("antialias", model_of(body, feed, to=to), feed, "Resize")


@quick
@given(
    st.sampled_from(["And", "Or", "Xor"]),
    st.sampled_from([np.int64, np.int32, np.uint8]),
    st.none() | st.integers(-300, 300),
    seeds,
)
def test_bitwise(kind, dtype, constant, seed):
    x, other = np.random.default_rng(seed).integers(-(2**63), 2**63, (2, 3, 5)).astype(dtype)
    feed = {"x": x} | ({"other": other} if constant is None else {})
    weights = {} if constant is None else {"other": np.int64(constant).astype(dtype)}
    proto = model_of(f"b = Bitwise{kind}(x, other) y = BitwiseNot(b)", feed, **weights)
    check("bits", proto, feed, f"Bitwise{kind} BitwiseNot")


@quick
@given(st.sampled_from(["LEFT", "RIGHT"]), st.sampled_from([np.uint8, np.uint32, np.uint64]), st.integers(0, 7))
def test_bit_shift(direction, dtype, by):
    feed, to = {"x": np.arange(0, 256, 17).reshape(4, 4)}, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    body = f'u = Cast<to={to}>(x) s = BitShift<direction="{direction}">(u, by) y = Cast<to=7>(s)'
    check("bits", model_of(body, feed, by=dtype(by)), feed, "BitShift")


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_bit_shift_by_any_count(direction, dtype):
    stored = np.int64 if dtype == np.uint64 else dtype
    ends, width = np.iinfo(stored), np.iinfo(stored).bits
    x, by = stored([[ends.min], [-5], [0], [5], [ends.max]]), stored([-1, 0, 1, width - 2, width - 1, width, 99])
    inner, outer = (onnx.helper.np_dtype_to_tensor_dtype(np.dtype(own)) for own in (dtype, stored))
    body = f'a = Cast<to={inner}>(x) b = Cast<to={inner}>(by) s = BitShift<direction="{direction}">(a, b)'
    simplify.prepare(model := ir.from_proto(model_of(f"{body} y = Cast<to={outer}>(s)", {"x": x, "by": by}, 28)))
    assert "bits" in simplify.lower(model)
    model.opset_imports[""] = 18
    want = (np.left_shift if direction == "LEFT" else np.right_shift)(x.astype(dtype), by.astype(dtype))
    np.testing.assert_array_equal(cpu.Runner(model)({"x": x, "by": by})["y"], want.astype(stored))


@quick
@given(
    st.sampled_from(["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "]),
    st.integers(2, 3),
    st.integers(2, 4),
    st.integers(3, 9),
)
def test_ceil_mode(start, kernel, stride, size):
    assume(1 + stride > kernel)
    feed = {"x": normal(2, 2, size, size + 1)}
    body = f"y = {start}ceil_mode=1, kernel_shape={[kernel] * 2}, strides={[stride] * 2}, pads=[1, 1, 1, 1]>(x)"
    check("ceil-mode", model_of(body, feed, 22), feed, "")


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@settings(quick, max_examples=4)
@given(sizes, sizes)
def test_rnn_layout(kind, gates, rows, length):
    """ONNX Runtime has no `layout=1`, so ONNX's own evaluator is the reference."""
    feed, weights = {"x": normal(rows, length, 3)}, {"w": normal(1, gates * 2, 3), "r": normal(1, gates * 2, 2)}
    proto = model_of(f"y, h = {kind}<layout=1, hidden_size=2>(x, w, r)", feed, outputs="y h", **weights)
    check("rnn-layout", proto, feed, "", evaluator=True)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Swish<alpha=0.5>(x)", 24),
        ("y = CenterCropPad<axes=[2, 3]>(x, size)", 18),
        ("y = Attention(x, x, x, , , , lengths)", 24),
    ],
)
@settings(quick, max_examples=4)
@given(sizes, seeds)
def test_functions(body, opset, rows, seed):
    feed = {"x": normal(rows, 2, 4, 6, seed=seed), "lengths": np.random.default_rng(seed).integers(1, 5, rows)}
    proto = model_of(body, feed, opset, size=np.int64([3, 9]))
    check("functions", proto, feed, "Swish CenterCropPad Attention", evaluator=True)


@quick
@given(st.integers(1, 12), st.integers(1, 30))
def test_tf_nearest(size, target):
    feed = {"x": normal(2, 3, size)}
    body = 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">(x, none, none, to)'
    check("tf-nearest", model_of(body, feed, 12, none=np.float32([]), to=np.int64([2, 3, target])), feed, "")


@quick
@given(st.permutations("aAbZ"), st.booleans())
def test_einsum(letters, is_explicit):
    b, i, j, d = letters
    feed = {"x": normal(2, 3, 4), "w": normal(2, 5, 4)}
    equation = f"{b}{i}{d},{b}{j}{d}" + f"->{b}{j}{i}" * is_explicit
    check("einsum", model_of(f'y = Einsum<equation="{equation}">(x, w)', feed), feed, "", evaluator=True)


@pytest.mark.parametrize("count", [0, 1, 7])
def test_nms_is_taken_out_of_its_guard(count):
    text = """(float[n, 4] boxes, float[n] scores) => (int64[k] kept) {
        size = Size(boxes) none = Equal(size, zero)
        kept = If(none) <then_branch = empty () => (int64[0] nothing) { nothing = Constant<value = int64[0] {}>() },
        else_branch = full () => (int64[k] column) {
            b = Unsqueeze(boxes, first) s = Unsqueeze(scores, both) found = NonMaxSuppression(b, s, most, overlap)
            column = Gather<axis=1>(found, two) }> }"""
    numbers = {"zero": 0, "first": [0], "both": [0, 1], "most": [9], "two": 2, "overlap": np.float32([0.1])}
    proto, feed = graph(text, **numbers), {"boxes": normal(count, 4), "scores": normal(count)}
    assert simplify.lower(model := ir.from_proto(proto)) == {"nms-guard": 1}
    assert "If" not in [node.op_type for node in model.graph]
    assert np.array_equal(cpu.Runner(model)(feed)["kept"], cpu.Runner(ir.from_proto(proto))(feed)["kept"])


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(x, k) b = Mul(a, x) y = Sub(b, k)",
        "a = Div(x, k) b = Max(a, k) y = Cast<to=1>(b)",
        "a = Greater(x, k) b = Where(a, x, k) y = MaxPool<kernel_shape=[2, 2]>(b)",
        "a = Cast<to=1>(x) b = Sqrt(a) c = Cast<to=2>(b) d = Transpose(c) y = Cast<to=7>(d)",
        "a = Cast<to=6>(x) b = Mul(a, a) c = Cast<to=2>(b) y = Concat<axis=1>(c, x)",
    ],
)
def test_uint8_arithmetic_wraps_as_it_did(body):
    feed = {"x": np.random.default_rng(0).integers(0, 256, (1, 2, 4, 4), np.uint8)}
    check("uint8", model_of(body, feed, k=np.uint8(77)), feed, "")
