"""End a detector's graph in box decoding and NMS, so that only the detections leave the GPU."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.config.engine import Nms
from pipeline.data.interface import Interface
from pipeline.detection import nms_graph
from pipeline.detection.nms import settings_of
from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Rewrite

_FLOAT, _INT = ir.DataType.FLOAT, ir.DataType.INT32


class AppendNms(Rewrite):
    """It computes in float32, and is added after the precision's conversion, so that nothing rounds or quantizes it."""

    def __init__(self, interface: Interface, half_io: bool = False) -> None:
        self._interface, self._half_io = interface, half_io

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        if (settings := settings_of(self._interface)) is None:
            return
        graph, names = model.graph, [tensor.name for tensor in self._interface.outputs]
        raw = next(value for value in graph.outputs if value.name == settings.output)
        op = Ops(opset=model.opset_imports[""])
        results = _detections(op, op.cast(raw, _FLOAT), settings)
        if self._half_io:
            results[:2] = [op.cast(value, ir.DataType.FLOAT16) for value in results[:2]]
        for value in (value for value in edit.values(model) if value.name in names):
            value.name = f"{value.name}/model"
        graph.extend(op.nodes(graph, "nms"))
        graph.outputs.clear()
        for name, value in zip(names, results, strict=True):
            value.name = name
            graph.outputs.append(value)
        passes.RemoveUnusedNodesPass()(model)
        edit.infer_types(model)
        yield raw.name


def _detections(op: Ops, raw: ir.Value, settings: Nms) -> list[ir.Value]:
    """Rows after `count` are zero."""
    axis = 1 if settings.layout == "yolov8" else 2
    corners = nms_graph.corners_of(op, *(op.Gather(raw, row, axis=axis) for row in range(4)))
    by_class = op.slice(raw, 1, 4) if axis == 1 else op.Mul(op.slice(raw, 2, 5), op.slice(raw, 2, 4, 5))
    scores, labels = op.reduce("Max", by_class, axis), op.cast(op.ArgMax(by_class, axis=axis, keepdims=0), _INT)
    picks = nms_graph.greedy(
        op,
        corners,
        op.Where(op.Greater(scores, settings.min_score), scores, nms_graph.DROPPED),
        None if settings.class_agnostic else labels,
        settings.iou,
        settings.max_detections,
        settings.max_candidates,
    )

    def picked(x: ir.Value, zero: object = 0.0) -> ir.Value:
        return op.Where(picks.is_real, op.GatherElements(x, picks.rows, axis=1), zero)

    return [
        op.Concat(*(op.unsqueeze(picked(corner), 2) for corner in corners), axis=2),
        picked(scores),
        picked(labels, np.int32(0)),
        op.reduce("Sum", op.cast(picks.is_real, _INT), 1),
        op.Reshape(picks.is_cut, [-1]),
    ]
