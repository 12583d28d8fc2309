"""ONNX Runtime's quantized forms. TensorRT takes only symmetric Q/DQ nodes, so the rest are computed in float.

A quantized tensor becomes floats that hold the same whole numbers. The results are thus those of the file, with its
rounding, and can be checked against it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, attributes, inputs, rank
from pipeline.graph.rewrites.preparing import MOVES_DATA

_EXACT = "holds whole numbers"  # marks a Cast that loses nothing, so that its reader can take its input instead
_QDQ = ("QuantizeLinear", "DequantizeLinear")
_UINT8, _INT32 = ir.DataType.UINT8, ir.DataType.INT32
_WHOLE = (ir.DataType.INT8, _UINT8, ir.DataType.INT16, ir.DataType.UINT16, _INT32)


def _as_integers(op: Ops, floats: ir.Value, dtype: ir.DataType) -> ir.Value:
    result = op.Cast(floats, to=int(dtype))
    op.tape.nodes[-1].meta[_EXACT] = True
    return result


def _floats_behind(value: ir.Value | None) -> ir.Value | None:
    node = None if value is None else value.producer()
    return node.inputs[0] if node is not None and node.meta.get(_EXACT) else None


def _as_floats(op: Ops, value: ir.Value) -> ir.Value:
    """A constant is converted here, as TensorRT casts no int8 weights, and onnxsim may not get to fold them."""
    if (weights := edit.constant(value)) is not None:
        return op.constant(weights.astype(op.dtype.numpy()))
    return op.cast(value, op.dtype) if (floats := _floats_behind(value)) is None else floats


def _along(op: Ops, value: ir.Value, trailing: int) -> ir.Value:
    """Shape a scale or a zero point for broadcasting, where so many axes follow that of the channels."""
    return value if rank(value) == 0 else op.Reshape(value, [-1, *[1] * trailing])


def _centred(op: Ops, q: ir.Value, zero: ir.Value | None, trailing: int = 0) -> ir.Value:
    floats = _as_floats(op, q)
    if zero is None:
        return floats
    return op.Sub(floats, _as_floats(op, zero) if rank(zero) == 0 else _along(op, _as_floats(op, zero), trailing))


def _dequantized(op: Ops, q: ir.Value, scale: ir.Value, zero: ir.Value | None, trailing: int = 0) -> ir.Value:
    return op.Mul(_centred(op, q, zero, trailing), _along(op, scale, trailing))


def _rounded(op: Ops, steps: ir.Value, zero: ir.Value | None, dtype: ir.DataType, trailing: int = 0) -> ir.Value:
    limits = np.iinfo(dtype.numpy())
    shifted = op.add(op.Round(steps), None if zero is None else _along(op, _as_floats(op, zero), trailing))
    return _as_integers(op, op.Clip(shifted, float(limits.min), float(limits.max)), dtype)


def _quantized(op: Ops, x: ir.Value, scale: ir.Value, zero: ir.Value | None, like: ir.Value) -> ir.Value:
    return _rounded(op, op.Div(x, scale), zero, (like if zero is None else zero).dtype or _UINT8)


def _integer_type(node: ir.Node) -> ir.DataType | None:
    x, _, zero = inputs(node, 3)
    if zero is not None or node.op_type == "DequantizeLinear":
        return (x if zero is None else zero).dtype  # type: ignore[no-any-return]
    return ir.DataType(node.attributes.get_int("output_dtype") or _UINT8)


def _qdq(node: ir.Node, op: Ops) -> ir.Value | None:
    (x, scale, zero), dtype, trailing = inputs(node, 3), _integer_type(node), 0
    if dtype is None or dtype not in _WHOLE or node.attributes.get_int("block_size"):
        return None
    if scale.shape is None or list(scale.shape) not in ([], [1]):
        if not (axes := rank(x)):
            return None
        trailing = axes - 1 - node.attributes.get_int("axis", 1) % axes
    if node.op_type == "DequantizeLinear":
        return _dequantized(op, x, scale, zero, trailing)
    return _rounded(op, op.Div(x, _along(op, scale, trailing)), zero, dtype, trailing)


def _dynamic_range(op: Ops, x: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return what DynamicQuantizeLinear does."""
    low, high = op.Min(op.ReduceMin(x, keepdims=0), 0.0), op.Max(op.ReduceMax(x, keepdims=0), 0.0)
    scale = op.Where(op.Greater(high, low), op.Div(op.Sub(high, low), 255.0), 1.0)
    zero = _rounded(op, op.Div(op.Neg(low), scale), None, _UINT8)
    scale.shape = zero.shape = ir.Shape([])
    return _rounded(op, op.Div(x, scale), zero, _UINT8), scale, zero


def _product(node: ir.Node, op: Ops, x: ir.Value, w: ir.Value, *zeros: Any) -> tuple[ir.Value, int]:
    """Multiply the whole numbers, which TF32 and fp16 hold exactly. Also return how many axes follow the channels."""
    if "Conv" not in node.op_type:
        return op.MatMul(_centred(op, x, zeros[0], 1), _centred(op, w, zeros[1])), 0
    spatial = (rank(w) or 4) - 2
    return op.Conv(_centred(op, x, zeros[0]), _centred(op, w, zeros[1], spatial + 1), **attributes(node)), spatial


def _linear_product(node: ir.Node, op: Ops) -> ir.Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = inputs(node, 9)
    total, trailing = _product(node, op, x, w, x_zero, w_zero)
    total = op.add(total, None if bias is None else _along(op, _as_floats(op, bias), trailing))
    factor = op.Div(op.Mul(x_scale, _along(op, w_scale, trailing)), scale)
    return _rounded(op, op.Mul(total, factor), zero, zero.dtype or _UINT8)


def _matmul_to_float(node: ir.Node, op: Ops) -> ir.Value:
    if node.op_type == "DynamicQuantizeMatMul":
        x, w, w_scale, w_zero, bias = inputs(node, 5)
        x, x_scale, x_zero = _dynamic_range(op, x)
    else:
        x, w, x_scale, w_scale, x_zero, w_zero, bias = inputs(node, 7)
    return op.add(op.Mul(_product(node, op, x, w, x_zero, w_zero)[0], op.Mul(x_scale, w_scale)), bias)


def _gemm(node: ir.Node, op: Ops) -> ir.Value:
    x, x_scale, x_zero, w, w_scale, w_zero, bias, scale, zero = inputs(node, 9)
    sides = _centred(op, x, x_zero), _centred(op, w, w_zero, node.attributes.get_int("transB", 0))
    total = op.add(op.Gemm(*sides, **attributes(node, "alpha")), None if bias is None else _as_floats(op, bias))
    y = op.Mul(total, op.Mul(op.Mul(x_scale, w_scale), node.attributes.get_float("alpha", 1.0)))
    return y if scale is None else _quantized(op, y, scale, zero, x)


def _around_float(count: int, node: ir.Node, op: Ops) -> ir.Value | None:
    """Each of `count` operands comes with its scale and zero point, and those of the result follow."""
    if node.attributes.get_int("channels_last", 0):
        return None
    given = inputs(node, 3 * count + 2)
    operands = [_dequantized(op, *given[3 * n : 3 * n + 3]) for n in range(count)]
    y = op.write(node.op_type.removeprefix("QLinear"), *operands, **attributes(node, "channels_last", "opset"))
    return _quantized(op, y, given[-2], given[-1], given[0])


def _concat(node: ir.Node, op: Ops) -> ir.Value:
    scale, zero, *given = inputs(node, len(node.inputs))
    operands = [_dequantized(op, *given[n : n + 3]) for n in range(0, len(given), 3)]
    return _quantized(op, op.Concat(*operands, **attributes(node)), scale, zero, given[0])


def _attention(node: ir.Node, op: Ops) -> ir.Value | None:
    """This and the next write ONNX Runtime's float operator, which `ort-fused` then takes apart."""
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = inputs(node, 9)
    operands = [_dequantized(op, x, x_scale, x_zero), _dequantized(op, w, w_scale, w_zero), bias, mask]
    return None if past is not None else op.Attention(*operands, domain=node.domain, **attributes(node))


def _embedding(node: ir.Node, op: Ops) -> Sequence[ir.Value]:
    given = inputs(node, 18)
    tables = [
        None if given[n] is None else _dequantized(op, given[n], given[n + 6], given[n + 11]) for n in range(2, 7)
    ]
    operands = [*given[:2], *tables, given[7]]
    return op.several("EmbedLayerNormalization", 2, *operands, domain=node.domain, **(attributes(node)))


def _moved(node: ir.Node, op: Ops) -> list[ir.Value] | None:
    """Rearrange the floats instead."""
    data = inputs(node, len(node.inputs) if node.op_type == "Concat" else 1)
    held = next((value.producer() for value in data if _floats_behind(value) is not None), None)
    if held is None or (node.op_type == "MaxPool" and len(node.outputs) > 1):
        return None
    operands = [*(_as_floats(op, value) for value in data), *node.inputs[len(data) :]]
    moved = op.several(node.op_type, len(node.outputs), *operands, **(attributes(node)))
    return [_as_integers(op, value, ir.DataType(held.attributes.get_int("to"))) for value in moved]


def _cast(node: ir.Node, op: Ops) -> ir.Value | None:
    floats = _floats_behind(node.inputs[0])
    return None if floats is None else op.Cast(floats, **attributes(node))


_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
_OPERATORS: dict[str, Rule] = {
    "DynamicQuantizeLinear": lambda node, op: _dynamic_range(op, *inputs(node, 1)),
    **dict.fromkeys(
        ("ConvInteger", "MatMulInteger"),
        lambda node, op: _as_integers(op, _product(node, op, *inputs(node, 4))[0], _INT32),
    ),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), _linear_product),
    **{f"com.microsoft.{name}": _qdq for name in _QDQ},
    **{f"com.microsoft.{name}": _matmul_to_float for name in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")},
    **{f"com.microsoft.QLinear{name}": functools.partial(_around_float, 1) for name in _UNARY},
    **{f"com.microsoft.QLinear{name}": functools.partial(_around_float, 2) for name in ("Add", "Mul")},
    "com.microsoft.QAttention": _attention,
    "com.microsoft.QEmbedLayerNormalization": _embedding,
    "com.microsoft.QGemm": _gemm,
    "com.microsoft.QLinearConcat": _concat,
}


def _is_refused(node: ir.Node) -> bool:
    if node.domain or node.op_type not in _QDQ:
        return f"{node.domain}.{node.op_type}".lstrip(".") in _OPERATORS
    dtype, zero = _integer_type(node), edit.constant(edit.input_at(node, 2))
    return dtype in _WHOLE and dtype != _INT32 and (dtype != ir.DataType.INT8 or bool(np.any(zero)))


def has_own_scales(model: ir.Model) -> bool:
    """Whether a graph is quantized, in the form that TensorRT takes."""
    nodes = list(model.graph.all_nodes())
    return any(node.op_type in _QDQ for node in nodes) and not any(map(_is_refused, nodes))


class ComputeQuantizedInFloat(Lowering):
    """A graph whose Q/DQ nodes TensorRT takes is left as it is."""

    rules: ClassVar[dict[str, Rule]] = {
        **_OPERATORS,
        **dict.fromkeys(_QDQ, _qdq),
        **dict.fromkeys((*MOVES_DATA, "MaxPool"), _moved),
        "Cast": _cast,
    }
    warning = (
        "The model is quantized in a form that TensorRT lacks, so it is built in float, from the dequantized weights "
        "and with the same rounding. For the speed of int8, start from the float model and set `precision: int8`."
    )

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        if any(map(_is_refused, model.graph.all_nodes())):
            yield from super().rewrite(model)


class DequantizeBiases(Lowering):
    """TensorRT wants a bias in float, and quantizes it itself."""

    rules: ClassVar[dict[str, Rule]] = {
        "DequantizeLinear": lambda node, op: _qdq(node, op) if _integer_type(node) == _INT32 else None
    }
