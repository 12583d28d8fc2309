"""Bit operations, as integer arithmetic. TensorRT has no wide unsigned types either, so those become int64."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.lowering.base import Lowering, Ops, Rule, inputs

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
    places = np.arange(_BITS if sides[0].dtype == _INT64 else 8 * int(sides[0].dtype.itemsize))
    are_set = [op.Not(op.Less(_low_bits(op, op.unsqueeze(x, -1), places + 1), 2**places)) for x in (a, b)]
    # Summed in halves, as ONNX Runtime adds int64 in float64.
    both = op.Where(op.And(*are_set), 2 ** (places % _HALF), 0)
    total = op.reduce("Sum", op.slice(both, -1, 0, _HALF), -1)
    if len(places) > _HALF:
        total = op.Add(total, op.Mul(op.reduce("Sum", op.slice(both, -1, _HALF), -1), 2**_HALF))
    return op.Sub(total, op.Where(op.And(op.Less(a, 0), op.Less(b, 0)), 2 ** len(places), 0))


def _bitwise(node: ir.Node, op: Ops) -> ir.Value | None:
    sides = inputs(node, len(node.inputs))
    if (dtype := sides[0].dtype) is None:
        return None
    a, b = (op.cast(x, _INT64) for x in (sides[0], sides[-1]))
    if node.op_type == "BitwiseNot":
        result = op.Sub(-1, a)
    elif node.op_type == "BitShift":
        factor = op.Gather(2 ** np.arange(_BITS + 1), b)
        is_left = node.attributes.get_string("direction") == "LEFT"
        result = op.Mul(a, factor) if is_left else op.Div(op.Sub(a, op.Mod(a, factor)), factor)
    else:
        both = _and(op, sides, a, b)
        shared = {"BitwiseOr": 1, "BitwiseXor": 2}.get(node.op_type)
        result = op.Sub(op.Add(a, b), op.Mul(both, shared)) if shared else both
    wraps = dtype.name.startswith("U") and dtype != ir.DataType.UINT64
    return op.cast(_low_bits(op, result, 8 * int(dtype.itemsize)) if wraps else result, dtype)


class BitsAsArithmetic(Lowering):
    """Values must lie within 62 bits."""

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
