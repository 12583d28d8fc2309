"""Bit operations, as integer arithmetic. TensorRT has no wide unsigned types either, so those become int64."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, inputs

_UNSIGNED = (ir.DataType.UINT16, ir.DataType.UINT32, ir.DataType.UINT64)
_INT64 = ir.DataType.INT64
_BITS, _HALF = 62, 31


def _low_bits(op: Ops, x: ir.Value, count: Any) -> ir.Value:
    return op.Mod(x, 2**count)


def _masked(op: Ops, x: ir.Value, mask: int) -> ir.Value:
    """Each run of ones in a mask keeps the difference of two remainders."""
    if mask < 0:
        return op.Sub(x, _masked(op, x, ~mask))
    runs = re.finditer("1+", f"{mask:b}"[::-1])
    return op.add(op.Mul(x, 0), *(op.Sub(_low_bits(op, x, r.end()), _low_bits(op, x, r.start())) for r in runs))


def _and(op: Ops, sides: list[Any], a: ir.Value, b: ir.Value) -> ir.Value:
    for side, other in zip(sides, (b, a), strict=True):
        if (mask := edit.constant(side)) is not None and mask.ndim == 0 and abs(int(mask)) < 2**_BITS:
            return _masked(op, other, int(mask))
    places = np.arange(min(_BITS, _width(sides[0].dtype)))
    are_set = [op.Not(op.Less(_low_bits(op, op.unsqueeze(x, -1), places + 1), 2**places)) for x in (a, b)]
    # Summed in halves, as ONNX Runtime adds int64 in float64.
    both = op.Where(op.And(*are_set), 2 ** (places % _HALF), 0)
    total = op.reduce("Sum", op.slice(both, -1, 0, _HALF), -1)
    if len(places) > _HALF:
        total = op.Add(total, op.Mul(op.reduce("Sum", op.slice(both, -1, _HALF), -1), 2**_HALF))
    # The bits above are those of a number from -2 to 1.
    top_a, top_b = (_shifted_right(op, x, 2 ** len(places)) for x in (a, b))
    is_odd = op.And(*(op.Equal(op.Mod(x, 2), 1) for x in (top_a, top_b)))
    top = op.Sub(op.cast(is_odd, _INT64), op.Where(op.And(op.Less(a, 0), op.Less(b, 0)), 2, 0))
    return op.Add(total, op.Mul(top, 2 ** len(places)))


def _width(dtype: ir.DataType) -> int:
    return 8 * int(dtype.itemsize)


def _shifted_right(op: Ops, x: ir.Value, factor: Any) -> ir.Value:
    return op.Div(op.Sub(x, op.Mod(x, factor)), factor)


def _shift(op: Ops, x: ir.Value, by: ir.Value, dtype: ir.DataType, is_left: bool) -> ir.Value:
    """A count that is negative or too large shifts every bit out."""
    width = _width(dtype)
    by = op.Where(op.And(op.Greater(by, -1), op.Less(by, width)), by, width)
    powers = np.array([2**n % 2**64 for n in range(width + 1)], np.uint64).view(np.int64)
    if is_left:
        return op.Mul(x, op.Gather(powers, by))
    result = _shifted_right(op, x, op.Gather(2 ** np.minimum(np.arange(width + 1), _BITS), by))
    if width > _BITS:  # a greater power than 2**62 does not fit
        result = op.Where(op.Greater(by, _BITS), _shifted_right(op, result, 2), result)
    if dtype == ir.DataType.UINT64:  # its top bit is no sign
        result = op.Add(result, op.Where(op.Less(x, 0), op.Gather(powers[::-1].copy(), by), 0))
    return result


def _bitwise(node: ir.Node, op: Ops) -> ir.Value | None:
    sides = inputs(node, len(node.inputs))
    if (dtype := sides[0].dtype) is None:
        return None
    a, b = (op.cast(x, _INT64) for x in (sides[0], sides[-1]))
    if node.op_type == "BitwiseNot":
        result = op.Sub(-1, a)
    elif node.op_type == "BitShift":
        result = _shift(op, a, b, dtype, node.attributes.get_string("direction") == "LEFT")
    else:
        both = _and(op, sides, a, b)
        shared = {"BitwiseOr": 1, "BitwiseXor": 2}.get(node.op_type)
        result = op.Sub(op.Add(a, b), op.Mul(both, shared)) if shared else both
    wraps = dtype.name.startswith("U") and dtype != ir.DataType.UINT64
    return op.cast(_low_bits(op, result, _width(dtype)) if wraps else result, dtype)


class BitsAsArithmetic(Lowering):
    """A uint64 is held as the int64 with the same bits."""

    rules: ClassVar[dict[str, Rule]] = dict.fromkeys(
        ("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"), _bitwise
    )

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        if not (changed := list(super().rewrite(model))):
            return
        yield from changed
        for value in edit.values(model):
            if value.dtype in _UNSIGNED and not (value.is_graph_input() or value.is_graph_output()):
                value.type = ir.TensorType(_INT64)
                if value.const_value is not None:
                    value.const_value = ir.tensor(value.const_value.numpy().astype(np.int64), name=value.name)
                elif (node := value.producer()) is not None and node.op_type == "Cast":
                    node.attributes["to"] = ir.AttrInt64("to", _INT64)
                elif node is not None and node.op_type == "Constant":
                    node.attributes["value"] = ir.AttrTensor("value", ir.tensor(edit.constant(value).astype(np.int64)))
