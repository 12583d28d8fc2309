"""Greedy NMS from operators that every TensorRT has, with results of a fixed size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from pipeline.graph.ops import Ops

# The score of a box that is no candidate. It is exact in fp16, to which TensorRT 8.6 can round it on the way.
DROPPED = -32768.0


class Picks(NamedTuple):
    rows: ir.Value  # [batch, count]: the number of each box that is kept, the best first
    is_real: ir.Value  # [batch, count]: false where the candidates had run out
    is_cut: ir.Value  # [batch, 1]: one of the two limits may have cost a detection


def greedy(
    op: Ops,
    corners: Sequence[ir.Value],
    scores: ir.Value,
    labels: ir.Value | None,
    iou: float,
    count: int,
    candidates: int,
) -> Picks:
    """Of the best `candidates`, keep the best and drop those that overlap it, `count` times.

    The values are [batch, boxes]. Rounds that work on all boxes at once are quicker, but only these steps are right for
    a chain of overlaps of any length. They are written out, so that the engine has no loop.
    """
    scores = op.Pad(scores, [0, 0, 0, candidates + 1], DROPPED)  # TopK needs that many, whatever the image's size
    best, order = op.several("TopK", 2, scores, [candidates + 1], axis=1)
    is_candidate, is_over = (op.Greater(op.slice(best, 1, *ends), DROPPED) for ends in ((0, candidates), (candidates,)))
    order = op.Where(is_candidate, op.slice(order, 1, 0, candidates), 0)
    drops = op.Or(_overlaps(op, corners, labels, order, iou), _diagonal(op, candidates))
    spares = op.cast(op.Not(drops), op.dtype)

    # Ranks stand for the scores, as they never tie. One that is dropped becomes 0.
    ranks, picked = op.Where(is_candidate, np.arange(candidates, 0.0, -1), 0.0), []

    def place(rank: ir.Value) -> ir.Value:
        return op.cast(op.Sub(float(candidates), op.Max(rank, 1.0)), ir.DataType.INT64)

    for _ in range(count):
        picked.append(op.reduce("Max", ranks, 1, keepdims=1))
        ranks = op.Mul(ranks, op.GatherND(spares, place(picked[-1]), batch_dims=1))
    found = op.Concat(*picked, axis=1)
    is_cut = op.Or(op.Greater(op.reduce("Max", ranks, 1, keepdims=1), 0.0), is_over)
    return Picks(op.GatherElements(order, place(found), axis=1), op.Greater(found, 0.0), is_cut)


def _diagonal(op: Ops, size: int) -> ir.Value:
    return op.Equal(np.arange(size)[None, :, None], np.arange(size)[None, None])


def _overlaps(op: Ops, corners: Sequence[ir.Value], labels: ir.Value | None, order: ir.Value, iou: float) -> ir.Value:
    """Return [batch, candidates, candidates]: whether two boxes of one class overlap by more than `iou`."""

    def paired(operator: str, x: ir.Value) -> ir.Value:
        return op.write(operator, op.unsqueeze(x, 2), op.unsqueeze(x, 1))

    x1, y1, x2, y2 = (op.GatherElements(corner, order, axis=1) for corner in corners)
    width, height = (op.Relu(op.Sub(paired("Min", high), paired("Max", low))) for low, high in ((x1, x2), (y1, y2)))
    shared = op.Mul(width, height)
    union = op.Sub(paired("Add", op.Mul(op.Sub(x2, x1), op.Sub(y2, y1))), shared)
    overlaps = op.Greater(op.Div(shared, op.Max(union, 1e-30)), iou)
    return overlaps if labels is None else op.And(overlaps, paired("Equal", op.GatherElements(labels, order, axis=1)))


def corners_of(op: Ops, x: ir.Value, y: ir.Value, width: ir.Value, height: ir.Value) -> list[ir.Value]:
    """Take boxes from their centres and sizes."""
    dx, dy = op.Mul(width, 0.5), op.Mul(height, 0.5)
    return [op.Sub(x, dx), op.Sub(y, dy), op.Add(x, dx), op.Add(y, dy)]
