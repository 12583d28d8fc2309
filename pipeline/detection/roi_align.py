"""RoiAlign, as a weighted sum of the pixels around each sample."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, inputs

_FLOAT, _INT = ir.DataType.FLOAT, ir.DataType.INT64
_HALF_PIXEL_FROM = 16  # the opset that made it the default


def _roi_align(node: ir.Node, op: Ops) -> ir.Value | None:
    """With no `sampling_ratio`, the number of samples depends on each box."""
    ratio = node.attributes.get_int("sampling_ratio", 0)
    if ratio < 1 or node.attributes.get_string("mode", "avg") != "avg":
        return None
    x, boxes, images = inputs(node, 3)
    dtype, op.dtype = op.dtype, _FLOAT  # fp16 is too coarse for a place in a large map
    corners = op.Mul(op.cast(boxes, _FLOAT), node.attributes.get_float("spatial_scale", 1.0))
    height, width = op.size(x, 2), op.size(x, 3)
    rows, row_weights = _neighbours(node, op, corners, 1, height, ratio)
    columns, column_weights = _neighbours(node, op, corners, 0, width, ratio)
    rows = op.Add(rows, op.unsqueeze(op.Mul(images, height), 1, 2))
    # The axes are: box, row and column of the output, a bin's rows and columns, and channel.
    places = op.Add(op.unsqueeze(op.Mul(rows, width), 2, 4), op.unsqueeze(columns, 1, 3))
    weights = op.Mul(op.unsqueeze(row_weights, 2, 4, 5), op.unsqueeze(column_weights, 1, 3, 5))
    pixels = op.Gather(op.Flatten(op.Transpose(x, perm=[0, 2, 3, 1]), axis=3), places)
    return op.Transpose(op.reduce("Sum", op.Mul(pixels, op.cast(weights, dtype)), 3, 4), perm=[0, 3, 1, 2])


def _neighbours(
    node: ir.Node, op: Ops, corners: ir.Value, axis: int, size: ir.Value, ratio: int
) -> tuple[ir.Value, ir.Value]:
    """Along x (0) or y (1), return the pixel on either side of each sample, and its weight: [box, bin, 2 * ratio]."""
    bins = node.attributes.get_int(("output_width", "output_height")[axis], 1)
    default = "half_pixel" if op.opset >= _HALF_PIXEL_FROM else "output_half_pixel"
    start, end = (op.Gather(corners, [[column]], axis=1) for column in (axis, axis + 2))
    length = op.Sub(end, start)
    if node.attributes.get_string("coordinate_transformation_mode", default) == "half_pixel":
        start = op.Sub(start, 0.5)
    else:
        length = op.Max(length, 1.0)
    shares = (np.arange(bins * ratio).reshape(bins, ratio) + 0.5) / (bins * ratio)
    sample, extent = op.Add(start, op.Mul(length, shares)), op.cast(size, _FLOAT)
    weight = op.Where(op.Or(op.Less(sample, -1.0), op.Greater(sample, extent)), 0.0, 1 / ratio)
    inside = op.Min(op.Max(sample, 0.0), last := op.Sub(extent, 1.0))
    before = op.Floor(inside)
    after, weight_after = op.Min(op.Add(before, 1.0), last), op.Mul(op.Sub(inside, before), weight)
    pixels = op.Cast(op.Concat(before, after, axis=2), to=int(_INT))
    return pixels, op.Concat(op.Sub(weight, weight_after), weight_after, axis=2)


class RoiAlignAsGather(Lowering):
    """RTX lacks the operator. TensorRT has it as a plugin, in a library that the wheel of 8.6 lacks."""

    rules: ClassVar[dict[str, Rule]] = {"RoiAlign": _roi_align}
    replaces_weights = True  # it adds constants, which the graph that a refit reads would lack

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        if any(node.op_type in self.rules for node in model.graph.all_nodes()):
            edit.infer_types(model)
            yield from super().rewrite(model)
