"""Other forms of the convolutions that TensorRT-RTX 1.4 builds without complaint, and computes wrongly."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, inputs

_PLAIN = {"group": 1, "dilations": 1, "pads": 0, "output_padding": 0}
_MOST_GROWTH = 4  # of the FLOPs


def _is_plain(node: ir.Node, **more: int) -> bool:
    wanted = {name: number for name, number in (_PLAIN | more).items() if name in node.attributes}
    return all(np.all(np.equal(node.attributes[name].value, number)) for name, number in wanted.items())


def _as_convolution(node: ir.Node, op: Ops) -> ir.Value | None:
    """Where the kernel is as large as the stride, as in a U-Net, each voxel alone makes one block of the output."""
    (x, _, bias), kernel, given = inputs(node, 3), edit.constant(node.inputs[1]), node.attributes
    if kernel is None or kernel.ndim != 5 or tuple(given.get_ints("strides", [1] * 3)) != kernel.shape[2:]:
        return None
    if "output_shape" in given or not _is_plain(node):
        return None
    channels, *block = kernel.shape[1:]
    spread = op.Conv(x, np.ascontiguousarray(kernel.reshape(len(kernel), -1).T)[..., None, None, None])
    sizes = op.slice(op.Shape(x), 0, 2)
    blocks = op.Reshape(spread, op.Concat([-1, *block], sizes, axis=0))
    woven = op.Transpose(blocks, perm=[0, 4, 1, 5, 2, 6, 3])
    y = op.Reshape(woven, op.Concat([-1, channels], op.Mul(sizes, block), axis=0))
    return y if bias is None else op.Add(y, op.Reshape(bias, [-1, 1, 1, 1]))


def _pointwise(node: ir.Node | None) -> tuple[Any, Any] | None:
    """Return the matrix and the bias of a 1x1 convolution, in float32."""
    if node is None or node.op_type != "Conv" or not _is_plain(node, strides=1):
        return None
    kernel, given = edit.constant(node.inputs[1]), edit.input_at(node, 2)
    if kernel is None or kernel.shape[2:] != (1, 1):
        return None
    bias = np.zeros(len(kernel)) if given is None else edit.constant(given)
    return None if bias is None else (kernel[:, :, 0, 0].astype(np.float32), bias.astype(np.float32))


def _as_one(node: ir.Node, op: Ops) -> ir.Value | None:
    between = inputs(node, 1)[0]
    first, second = _pointwise(before := between.producer()), _pointwise(node)
    if not (first and second) or len(between.uses()) > 1 or between.is_graph_output():
        return None
    if len(second[0]) * first[0].shape[1] > _MOST_GROWTH * (first[0].size + second[0].size):
        return None
    kernel, bias = (second[0] @ first[0])[..., None, None], second[0] @ first[1] + second[1]
    dtype = edit.constant(node.inputs[1]).dtype
    return op.Conv(before.inputs[0], kernel.astype(dtype), bias.astype(dtype))


class MergePointwisePairs(Lowering):
    """Two 1x1 convolutions in a row, as at the end of an EfficientNet, are fused into a kernel that is wrong."""

    replaces_weights = True
    rules: ClassVar[dict[str, Rule]] = {"Conv": _as_one}


class UpsamplingAsConvolution(Lowering):
    """A 3-D transposed convolution has been right only where its input is a cube."""

    replaces_weights = True
    rules: ClassVar[dict[str, Rule]] = {"ConvTranspose": _as_convolution}
