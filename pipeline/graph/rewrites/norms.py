"""Group norms in fp16, in forms that TensorRT-RTX 1.4 can run."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, attributes, inputs, rank, static_size

_LAYER_NORM_FROM, _GROUPED_RANK = 17, 3
_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def _by_channel(op: Ops, x: ir.Value, channels: int, groups: int, epsilon: float) -> ir.Value:
    """Take both moments in one pass, channel by channel, so that the image keeps the convolutions' layout.

    One pass loses digits where the mean is hundreds of times the spread, when `x` in fp16 has few left itself.
    Subtracting a pivot first costs RTX 1.4 up to twice the time of a block.
    """
    axes, wide = range(2, rank(x) or 0), op.cast(x, _FLOAT)

    def group_means(values: ir.Value) -> ir.Value:
        by_group = op.Reshape(op.reduce("Mean", values, *axes, keepdims=1), [0, groups, channels // groups])
        by_channel = op.Expand(op.reduce("Mean", by_group, 2, keepdims=1), [1, 1, channels // groups])
        return op.Reshape(by_channel, [0, channels, *[1] * len(axes)])

    mean = group_means(wide)
    variance = op.Max(op.Sub(group_means(op.Mul(wide, wide)), op.Mul(mean, mean)), np.float32(0))
    rounded = op.cast(mean, _HALF)  # subtracting from `wide` instead would make RTX store the whole image in fp32
    centred = op.Sub(op.cast(op.Sub(x, rounded), _FLOAT), op.Sub(mean, op.cast(rounded, _FLOAT)))
    return op.cast(op.Mul(centred, op.Reciprocal(op.Sqrt(op.Add(variance, np.float32(epsilon))))), _HALF)


def _group_norm(node: ir.Node, op: Ops) -> ir.Value | None:
    """PyTorch exports a group norm as an instance norm of [batch, groups, values], with no weights of its own."""
    x, scale, bias = inputs(node, 3)
    scale, bias, before = edit.constant(scale), edit.constant(bias), x.producer()
    if before is None or before.op_type != "Reshape" or scale is None or bias is None or op.opset < _LAYER_NORM_FROM:
        return None
    image, grouped = inputs(before, 2)
    shape = edit.constant(grouped)
    if shape is None or len(shape) != _GROUPED_RANK or scale.dtype != "float16" or (scale != 1).any() or bias.any():
        return None
    channels = static_size(image, 1) if (rank(image) or 0) >= _GROUPED_RANK else None
    if not channels or channels % len(scale) or shape[0] not in (0, static_size(image, 0)):
        return op.LayerNormalization(x, scale[:1], axis=-1, **attributes(node))
    return op.Reshape(_by_channel(op, image, channels, len(scale), node.attributes.get_float("epsilon", 1e-5)), grouped)


class ExpandGroupNorms(Lowering):
    """RTX 1.4 fuses an fp16 group norm with the SiLU after it, into a kernel that it does not have for Hopper."""

    rules: ClassVar[dict[str, Rule]] = {"InstanceNormalization": _group_norm}
    replaces_weights = True
