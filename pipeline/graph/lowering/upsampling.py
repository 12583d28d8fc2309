"""TensorRT-RTX 1.4 computes a 3-D transposed convolution wrongly unless its input is a cube."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.lowering.base import Lowering, Ops, Rule, inputs

_PLAIN = {"group": 1, "dilations": 1, "pads": 0, "output_padding": 0}


def _as_convolution(node: ir.Node, op: Ops) -> ir.Value | None:
    """Where the kernel is as large as the stride, as in a U-Net, each voxel alone makes one block of the output."""
    (x, _, bias), kernel, given = inputs(node, 3), edit.constant(node.inputs[1]), node.attributes
    if kernel is None or kernel.ndim != 5 or tuple(given.get_ints("strides", [1] * 3)) != kernel.shape[2:]:
        return None
    if "output_shape" in given or any(
        np.any(given[name].value != np.array(_PLAIN[name])) for name in given.keys() & _PLAIN
    ):
        return None
    channels, *block = kernel.shape[1:]
    spread = op.Conv(x, np.ascontiguousarray(kernel.reshape(len(kernel), -1).T)[..., None, None, None])
    sizes = op.slice(op.Shape(x), 0, 2)
    blocks = op.Reshape(spread, op.Concat([-1, *block], sizes, axis=0))
    woven = op.Transpose(blocks, perm=[0, 4, 1, 5, 2, 6, 3])
    y = op.Reshape(woven, op.Concat([-1, channels], op.Mul(sizes, block), axis=0))
    return y if bias is None else op.Add(y, op.Reshape(bias, [-1, 1, 1, 1]))


class UpsamplingAsConvolution(Lowering):
    rules: ClassVar[dict[str, Rule]] = {"ConvTranspose": _as_convolution}
