"""Scatter with a reduction, by comparing every place with every index. It takes memory for all those pairs."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, inputs, rank, static_size

# The reduction along an axis, the same for two tensors, and the value that changes neither.
_REDUCTIONS = {
    "add": ("Sum", "Add", 0),
    "mul": ("Prod", "Mul", 1),
    "max": ("Max", "Max", -math.inf),
    "min": ("Min", "Min", math.inf),
}


def _neutral(node: ir.Node) -> Any:
    neutral = _REDUCTIONS[str(node.attributes.get_string("reduction"))][2]
    dtype: Any = inputs(node, 1)[0].dtype.numpy()
    if np.issubdtype(dtype, np.integer):
        neutral = int(np.clip(neutral, -(2**31), 2**31 - 1))  # TensorRT 8.6 has no more
    return np.array(neutral, dtype)


def _reduced(node: ir.Node, op: Ops, hits: ir.Value, updates: ir.Value, axis: int) -> ir.Value:
    kind = _REDUCTIONS[str(node.attributes.get_string("reduction"))][0]
    return op.reduce(kind, op.Where(hits, updates, _neutral(node)), axis)


def _from_the_start(op: Ops, indices: ir.Value, size: ir.Value) -> ir.Value:
    indices = op.cast(indices, ir.DataType.INT64)
    return op.Where(op.Less(indices, 0), op.Add(indices, size), indices)


def _elements(node: ir.Node, op: Ops) -> ir.Value | None:
    (data, indices, updates), reduction = inputs(node, 3), node.attributes.get_string("reduction")
    if reduction not in _REDUCTIONS or not (axes := rank(data)) or data.dtype is None:
        return None
    axis = node.attributes.get_int("axis", 0) % axes
    places = op.unsqueeze(op.positions(data, axis), *range(1, axes - axis + 1))
    hits = op.Equal(places, op.unsqueeze(_from_the_start(op, indices, op.size(data, axis)), axis))
    gathered = _reduced(node, op, hits, op.unsqueeze(updates, axis), axis + 1)
    if any(n != axis and (static_size(data, n) or -1) != static_size(indices, n) for n in range(axes)):
        # The indices may cover only a corner of the data.
        pads = op.Concat([0] * axes, op.Sub(op.Shape(data), op.Shape(gathered)), axis=0)
        gathered = op.Pad(gathered, pads, _neutral(node))
    return op.write(_REDUCTIONS[reduction][1], data, gathered)


def _summed(op: Ops, hits: ir.Value, rows: ir.Value) -> ir.Value:
    """A matmul would spread an infinity over all places, as 0 * inf is NaN. So those are counted apart."""
    below, above = op.Less(rows, math.inf), op.Greater(rows, -math.inf)
    total = op.MatMul(hits, op.Where(op.And(below, above), rows, 0.0))
    for is_within, infinity in ((below, math.inf), (above, -math.inf)):  # NaN counts as both
        count = op.MatMul(hits, op.cast(op.Not(is_within), op.dtype))
        total = op.Add(total, op.Where(op.Greater(count, 0.0), infinity, 0.0))
    return total


def _nd(node: ir.Node, op: Ops) -> ir.Value | None:
    (data, indices, updates), reduction = inputs(node, 3), node.attributes.get_string("reduction")
    if reduction not in _REDUCTIONS or data.dtype is None or not (depth := static_size(indices, -1)):
        return None
    indices = op.Reshape(indices, [-1, depth])
    flat, count = op.Identity(0), op.Identity(1)
    for axis in range(depth):
        size = op.size(data, axis)
        flat = op.Add(op.Mul(flat, size), _from_the_start(op, op.Gather(indices, axis, axis=1), size))
        count = op.Mul(count, size)
    hits = op.Equal(op.unsqueeze(op.Range(0, count, 1), 1), flat)
    width = op.unsqueeze(op.Div(op.reduce("Prod", op.Shape(data), 0), count), 0)
    rows = op.Reshape(updates, op.Concat(op.Shape(flat), width, axis=0), allowzero=1)
    if reduction == "add" and data.dtype.is_floating_point():
        gathered = _summed(op, op.cast(hits, data.dtype), rows)
    else:
        gathered = _reduced(node, op, op.unsqueeze(hits, 2), rows, 1)
    return op.write(_REDUCTIONS[reduction][1], data, op.Reshape(gathered, op.Shape(data)))


class ReduceScatters(Lowering):
    rules: ClassVar[dict[str, Rule]] = {"ScatterElements": _elements, "ScatterND": _nd}
