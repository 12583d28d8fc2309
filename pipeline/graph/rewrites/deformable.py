"""A deformable convolution, as a GridSample at each place of the kernel and then a 1x1 convolution."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, inputs


def _deform_conv(node: ir.Node, op: Ops) -> ir.Value | None:
    x, weights, offsets, bias, mask = inputs(node, 5)
    if weights.shape is None or not weights.shape.is_static() or len(weights.shape) != 4:
        return None
    filters, channels, *kernel = weights.shape.numpy()
    group, places = node.attributes.get_int("group", 1), int(np.prod(kernel))
    strides, dilations = (node.attributes.get_ints(name, [1, 1]) for name in ("strides", "dilations"))
    pads, size = node.attributes.get_ints("pads", [0] * 4), op.slice(op.Shape(offsets), 0, 2)
    # Each group of channels with offsets of its own becomes a row of the batch.
    shared = channels * group // node.attributes.get_int("offset_group", 1)
    rows = op.Reshape(x, op.Concat([-1, shared], op.slice(op.Shape(x), 0, 2), axis=0))
    shifts, coordinates = op.Reshape(offsets, op.Concat([-1, places, 2], size, axis=0)), []
    for axis in (1, 0):  # a grid holds x before y
        window = op.Mul(op.cast(op.positions(offsets, 2 + axis), op.dtype), float(strides[axis]))
        within = np.indices(kernel)[axis].reshape(-1, 1, 1) * dilations[axis] - pads[axis] + 0.5
        pixel = op.Add(op.Add(op.unsqueeze(window, 1 - axis), within), op.Gather(shifts, axis, axis=2))
        scaled = op.Div(op.Mul(pixel, 2.0), op.cast(op.size(x, 2 + axis), op.dtype))
        coordinates.append(op.Reshape(op.Sub(scaled, 1.0), [0, places, -1, 1]))
    samples = op.GridSample(rows, op.Concat(*coordinates, axis=3))
    if mask is not None:
        samples = op.Mul(samples, op.Reshape(mask, op.Concat([-1, 1], op.slice(op.Shape(samples), 0, 2), axis=0)))
    columns = op.Reshape(samples, op.Concat([-1, channels * group * places], size, axis=0))
    return op.Conv(columns, op.Reshape(weights, [filters, -1, 1, 1]), bias, group=group)


class DeformConvAsGridSample(Lowering):
    rules: ClassVar[dict[str, Rule]] = {"DeformConv": _deform_conv}
