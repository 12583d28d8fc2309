"""Fold the normalisation of images into a graph, so that a quarter of the bytes cross to the GPU."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from pipeline.data.interface import Interface
from pipeline.data.pixels import TO_NCHW
from pipeline.graph import edit
from pipeline.graph.passes import Rewrite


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
            tape, dtype, shape = ir.tape.Tape(), value.dtype, (1, -1, 1, 1) if pixels.nchw else (1, 1, 1, -1)
            gain, offset = (ir.tensor(np.reshape(v, shape).astype(dtype.numpy())) for v in (pixels.gain, pixels.offset))
            value.replace_all_uses_with(normalised := ir.Value())
            image = tape.op("Cast", [value], {"to": int(dtype)})
            if pixels.reverse:
                order = ir.tensor(np.arange(len(pixels.gain))[::-1].astype(np.int64))
                image = tape.op("Gather", [image, tape.initializer(order, "channels")], {"axis": 3})
            if pixels.nchw:
                image = tape.op("Transpose", [image], {"perm": list(TO_NCHW)})
            image = tape.op("Mul", [image, tape.initializer(gain, "gain")])
            tape.op("Add", [image, tape.initializer(offset, "offset")], output=normalised)
            graph.insert_before(graph[0], edit.nodes_of(tape, graph, f"preprocess/{tensor.name}"))
            value.type, value.shape = ir.TensorType(ir.DataType.UINT8), ir.Shape(tensor.shape)
            yield value.name
