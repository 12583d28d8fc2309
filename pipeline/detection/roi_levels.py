"""torchvision's MultiScaleRoIAlign, with no NonZero to pick the boxes of each level."""

from __future__ import annotations

from typing import ClassVar

import onnx_ir as ir

from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, attributes, inputs


def _mask(indices: ir.Value) -> ir.Value | None:
    """Return the mask whose places these are."""
    node = indices.producer()
    if node and node.op_type in ("Expand", "Reshape", "Squeeze", "Transpose"):
        return _mask(inputs(node, 1)[0])
    return node.inputs[0] if node and node.op_type == "NonZero" else None


def _of_all_boxes(value: ir.Value, mask: ir.Value, op: Ops) -> ir.Value | None:
    """Given some columns of the rows that the mask picks, write the same columns of all rows."""
    node = value.producer()
    if not node or node.op_type not in ("Cast", "Gather", "Squeeze"):
        return None
    source, *others = inputs(node, len(node.inputs))
    if node.op_type == "Gather" and not node.attributes.get_int("axis", 0):
        return source if _mask(others[0]) is mask else None
    whole = _of_all_boxes(source, mask, op)
    return None if whole is None else op.write(node.op_type, whole, *others, **attributes(node))


def _merge_level(node: ir.Node, op: Ops) -> ir.Value | None:
    earlier, indices, updates = inputs(node, 3)
    mask, pooling = _mask(indices), updates.producer()
    replaces_rows = not node.attributes.get_int("axis", 0) and node.attributes.get_string("reduction", "none") == "none"
    if mask is None or not pooling or pooling.op_type != "RoiAlign" or not replaces_rows:
        return None
    features, *picked = inputs(pooling, 3)
    boxes, images = (_of_all_boxes(value, mask, op) for value in picked)
    if boxes is None or images is None:
        return None
    pooled = op.RoiAlign(features, boxes, images, **attributes(pooling))
    return op.Where(op.unsqueeze(op.cast(mask, ir.DataType.BOOL), 1, 2, 3), pooled, earlier)


class PoolAtEveryLevel(Lowering):
    """When one level has no box, TensorRT 8.6.0 loses the features of the others."""

    rules: ClassVar[dict[str, Rule]] = {"ScatterElements": _merge_level}
