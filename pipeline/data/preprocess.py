"""Fold the normalisation of images into a graph, so that a quarter of the bytes cross to the GPU."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from pipeline.data.interface import Interface
from pipeline.data.pixels import TO_NCHW
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Rewrite


class FoldPreprocessing(Rewrite):
    """Make each image input uint8 NHWC, as the engine's interface has it."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        graph = model.graph
        for tensor, value in zip(self._interface.inputs, graph.inputs, strict=True):
            if not (pixels := self._interface.pixels.get(tensor.name)):
                continue
            assert value.dtype is not None
            op, shape = Ops(usual_float=value.dtype), (1, -1, 1, 1) if pixels.nchw else (1, 1, 1, -1)
            image = op.Cast(value, to=int(value.dtype))
            if pixels.reverse:
                image = op.Gather(image, list(range(len(pixels.gain)))[::-1], axis=3)
            if pixels.nchw:
                image = op.Transpose(image, perm=list(TO_NCHW))
            image = op.Add(op.Mul(image, np.reshape(pixels.gain, shape)), np.reshape(pixels.offset, shape))
            op.pass_on(value, image, f"preprocess/{tensor.name}")
            value.type, value.shape = ir.TensorType(ir.DataType.UINT8), ir.Shape(tensor.shape)
            yield value.name
