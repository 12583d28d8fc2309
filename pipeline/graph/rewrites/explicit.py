"""Spell out the optional parts of nodes, where an older TensorRT gets them wrong. Types must have been inferred."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import END, Ops
from pipeline.graph.rewrites.base import Lowering, Rewrite, Rule, inputs


class SliceShapes(Rewrite):
    """Write a Shape with `start` or `end` as a Slice of the whole shape."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for node in model.graph.all_nodes():
            if node.op_type != "Shape":
                continue
            bounds = node.attributes.get_int("start", 0), node.attributes.get_int("end", END)
            if bounds != (0, END):
                op = Ops()
                op.replace(node, [op.slice(op.Shape(*node.inputs), 0, *bounds)])
                yield node.name


class AddLayerNormBias(Rewrite):
    """Give a bias of zeros to a LayerNormalization that has none."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for node in model.graph.all_nodes():
            scale = node.inputs[1] if node.op_type == "LayerNormalization" and not edit.input_at(node, 2) else None
            if scale is not None and scale.dtype and scale.shape is not None and scale.shape.is_static():
                edit.set_input(node, 2, np.zeros(scale.shape.numpy(), scale.dtype.numpy()), "bias")
                yield node.name


class RespellCubic(Rewrite):
    """Give a cubic GridSample the name that its mode had before opset 20. RTX 1.4 takes the new one for `nearest`."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for node in model.graph.all_nodes():
            if node.op_type == "GridSample" and node.attributes.get_string("mode") == "cubic":
                node.attributes["mode"] = ir.AttrString("mode", "bicubic")
                yield node.name


class StateKernelShapes(Rewrite):
    """Give `kernel_shape` to a convolution. Without it, weights that come from a DequantizeLinear are refused."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for node in model.graph.all_nodes():
            if node.op_type in ("Conv", "ConvTranspose") and "kernel_shape" not in node.attributes:
                kernel = node.inputs[1]
                if kernel is not None and kernel.shape is not None and kernel.shape.is_static():
                    node.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", kernel.shape.numpy()[2:])
                    yield node.name


class StateQuantizerDefaults(Rewrite):
    """Give each int8 Q/DQ node its zero point, and one that works by channel its axis."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for node in model.graph.all_nodes():
            if node.op_type not in ("QuantizeLinear", "DequantizeLinear") or (scale := node.inputs[1]) is None:
                continue
            if scale.shape is None or not scale.shape.is_static():
                continue
            source = node.inputs[0]
            if edit.input_at(node, 2) is None and source is not None and source.dtype == ir.DataType.INT8:
                edit.set_input(node, 2, np.zeros(scale.shape.numpy(), np.int8), "zero_point")
                yield node.name
            if "axis" not in node.attributes and np.prod(scale.shape.numpy()) > 1:
                node.attributes["axis"] = ir.AttrInt64("axis", 1)
                yield node.name


def _one_sided_clip(node: ir.Node, op: Ops) -> ir.Value | None:
    x, low, high = inputs(node, 3)
    if x.dtype != ir.DataType.FLOAT16 or (low is None) == (high is None):
        return None
    return op.Min(x, high) if low is None else op.Max(x, low)


class OneSidedClips(Lowering):
    """TensorRT-RTX gives a missing bound float32's limit, and prints for each profile that fp16 cannot hold that."""

    rules: ClassVar[dict[str, Rule]] = {"Clip": _one_sided_clip}
