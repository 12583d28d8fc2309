"""The fused operators that ONNX Runtime's optimizers write, as the standard ones that they were made from."""

from __future__ import annotations

import math
from typing import ClassVar

import onnx_ir as ir

from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, inputs, rank, static_size


def _gelu(node: ir.Node, op: Ops) -> ir.Value:
    return _erf_gelu(op, op.add(*inputs(node, 2)))


def _erf_gelu(op: Ops, x: ir.Value) -> ir.Value:
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)


def _fast_gelu(node: ir.Node, op: Ops) -> ir.Value:
    x = op.add(*inputs(node, 2))
    inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))


def _quick_gelu(node: ir.Node, op: Ops) -> ir.Value:
    return op.Mul(node.inputs[0], op.Sigmoid(op.Mul(node.inputs[0], node.attributes.get_float("alpha", 1.702))))


def _split_gelu(node: ir.Node, op: Ops) -> ir.Value | None:
    x, bias = inputs(node, 2)
    if not (width := static_size(bias, 0)):
        return None
    x = op.Add(x, bias)
    return op.Mul(op.slice(x, -1, 0, width // 2), _erf_gelu(op, op.slice(x, -1, width // 2)))


def _normalized(op: Ops, x: ir.Value, gain: ir.Value, bias: ir.Value | None, epsilon: float, rms: bool) -> ir.Value:
    if not rms and op.opset >= 17:
        return op.LayerNormalization(x, gain, bias, axis=-1, epsilon=epsilon)
    x = x if rms else op.Sub(x, op.reduce("Mean", x, -1, keepdims=1))
    spread = op.Sqrt(op.Add(op.reduce("Mean", op.Pow(x, 2.0), -1, keepdims=1), epsilon))
    return op.add(op.Mul(op.Div(x, spread), gain), bias)


def _layer_norm(node: ir.Node, op: Ops) -> ir.Value | None:
    """ONNX Runtime writes these two in ONNX's own domain, at any opset."""
    (x, gain, bias), rms = inputs(node, 3), node.op_type.startswith("Simplified")
    if (not rms and op.opset >= 17) or node.attributes.get_int("axis", -1) not in (-1, (rank(x) or 0) - 1):
        return None
    return _normalized(op, x, gain, bias, node.attributes.get_float("epsilon", 1e-5), rms)


def _skip_layer_norm(node: ir.Node, op: Ops) -> list[ir.Value | None]:
    x, skip, gain, beta, bias = inputs(node, 5)
    if rms := "Simplified" in node.op_type:
        beta, bias = None, beta
    total = op.add(x, bias, skip)
    return [_normalized(op, total, gain, beta, node.attributes.get_float("epsilon", 1e-12), rms), None, None, total]


def _embed_layer_norm(node: ir.Node, op: Ops) -> list[ir.Value | None]:
    ids, segment_ids, words, places, segments, gain, beta, mask, place_ids = inputs(node, 9)
    place = op.Gather(places, op.positions(ids, 1) if place_ids is None else place_ids)
    total = op.add(op.Gather(words, ids), place, None if segment_ids is None else op.Gather(segments, segment_ids))
    lengths = None if mask is None else op.reduce("Sum", mask, 1)
    return [_normalized(op, total, gain, beta, node.attributes.get_float("epsilon", 1e-12), False), lengths, total]


def _attend(
    node: ir.Node, op: Ops, qkv: list[ir.Value], width: int | None, mask: ir.Value | None, bias: ir.Value | None
) -> ir.Value | None:
    """A mask holds each row's length, or a 1 for each key, or for each pair of a query and a key."""
    heads, mask_rank = node.attributes.get_int("num_heads", 1), 0 if mask is None else rank(mask)
    scale = node.attributes.get_float("scale", 0.0) or (width and (width / heads) ** -0.5)
    if not scale or mask_rank not in (0, 1, 2, 3) or node.attributes.get_int("do_rotary"):
        return None
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    q, k, v = (op.Transpose(op.Reshape(x, [0, 0, heads, -1]), perm=p) for x, p in zip(qkv, orders, strict=True))
    scores, hidden = op.add(op.Mul(op.MatMul(q, k), scale), bias), []
    keys = op.positions(qkv[1], 1)
    if mask is not None and mask_rank == 1:
        hidden.append(op.Not(op.Less(keys, op.unsqueeze(op.cast(mask, ir.DataType.INT64), 1, 2, 3))))
    elif mask is not None:
        hidden.append(op.Not(op.cast(op.unsqueeze(mask, *range(1, 5 - (mask_rank or 0))), ir.DataType.BOOL)))
    if node.attributes.get_int("unidirectional", 0):
        hidden.append(op.Greater(keys, op.unsqueeze(op.positions(qkv[0], 1), 1)))
    for where in hidden:
        scores = op.Add(scores, op.Where(where, node.attributes.get_float("mask_filter_value", -10000.0), 0.0))
    return op.Reshape(op.Transpose(op.MatMul(op.Softmax(scores, axis=-1), v), perm=[0, 2, 1, 3]), [0, 0, -1])


def _thirds(op: Ops, packed: ir.Value, widths: list[int]) -> list[ir.Value]:
    return [op.slice(packed, -1, sum(widths[:n]), sum(widths[: n + 1])) for n in range(3)]


def _attention(node: ir.Node, op: Ops) -> ir.Value | None:
    x, weights, bias, mask, past, score_bias = inputs(node, 6)
    if past is not None or not (width := static_size(weights, 1)):
        return None
    widths = list(node.attributes.get_ints("qkv_hidden_sizes", [width // 3] * 3))
    return _attend(node, op, _thirds(op, op.add(op.MatMul(x, weights), bias), widths), widths[0], mask, score_bias)


def _multi_head_attention(node: ir.Node, op: Ops) -> ir.Value | None:
    *qkv, bias, mask, score_bias, past = inputs(node, 7)
    if past is not None or any(x is None or rank(x) != 3 for x in qkv) or not (width := static_size(qkv[0], 2)):
        return None
    if bias is not None:
        biases = _thirds(op, bias, [width, width, static_size(qkv[2], 2) or width])
        qkv = [op.Add(x, own) for x, own in zip(qkv, biases, strict=True)]
    return _attend(node, op, qkv, width, mask, score_bias)


def _matmul(node: ir.Node, op: Ops) -> ir.Value | None:
    if node.attributes.get_int("transBatchA", 0) or node.attributes.get_int("transBatchB", 0):
        return None
    sides = inputs(node, 2)
    for index, flag in enumerate(("transA", "transB")):
        if node.attributes.get_int(flag, 0):
            if not (axes := rank(sides[index])):
                return None
            sides[index] = op.Transpose(sides[index], perm=[*range(axes - 2), axes - 1, axes - 2])
    return op.Mul(op.MatMul(*sides), node.attributes.get_float("alpha", 1.0))


def _with_activation(node: ir.Node, op: Ops) -> ir.Value:
    """A convolution's fourth input is added before the activation."""
    *operands, residual = inputs(node, 4)
    own = {name: a.value for name, a in node.attributes.items() if not name.startswith("activation")}
    y = op.add(op.write(node.op_type.removeprefix("Fused"), *operands, **own), residual)
    kind = node.attributes.get_string("activation") or "Identity"
    values = list(node.attributes.get_floats("activation_params", ())) or [
        node.attributes[name].value for name in ("activation_alpha", "activation_beta") if name in node.attributes
    ]
    if kind == "Clip":
        return op.Clip(y, *values)
    return op.write(kind, y, **dict(zip(("alpha", "beta"), values, strict=False)))


class UnfuseOrtOperators(Lowering):
    rules: ClassVar[dict[str, Rule]] = {
        "LayerNormalization": _layer_norm,
        "SimplifiedLayerNormalization": _layer_norm,
        "com.microsoft.Attention": _attention,
        "com.microsoft.BiasAdd": lambda node, op: op.add(*inputs(node, 3)),
        "com.microsoft.BiasGelu": _gelu,
        "com.microsoft.BiasSplitGelu": _split_gelu,
        "com.microsoft.EmbedLayerNormalization": _embed_layer_norm,
        "com.microsoft.FastGelu": _fast_gelu,
        "com.microsoft.FusedConv": _with_activation,
        "com.microsoft.FusedGemm": _with_activation,
        "com.microsoft.FusedMatMul": _matmul,
        "com.microsoft.Gelu": _gelu,
        "com.microsoft.MultiHeadAttention": _multi_head_attention,
        "com.microsoft.QuickGelu": _quick_gelu,
        "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
        "com.microsoft.SkipSimplifiedLayerNormalization": _skip_layer_norm,
    }
