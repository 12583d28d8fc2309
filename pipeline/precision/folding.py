"""Fold the normalisation of images into a graph, so that a quarter of the bytes cross to the GPU."""

import numpy as np
import onnx_ir as ir

from pipeline.data.interface import Interface
from pipeline.data.pixels import TO_NCHW
from pipeline.graph import edit


def fold_pixels(model: ir.Model, interface: Interface) -> None:
    """Make each image input uint8 NHWC, as the engine's interface has it."""
    graph = model.graph
    for tensor, value in zip(interface.inputs, graph.inputs, strict=True):
        if not (pixels := interface.pixels.get(tensor.name)):
            continue
        assert value.dtype is not None
        dtype, uses = value.dtype, list(value.uses())
        chain = edit.Chain(graph, value, f"preprocess/{tensor.name}")
        chain.add("Cast", to=int(dtype))
        if pixels.reverse:
            chain.add("Gather", np.arange(len(pixels.gain))[::-1].astype(np.int64), axis=3)
        if pixels.nchw:
            chain.add("Transpose", perm=list(TO_NCHW))
        shape = (1, -1, 1, 1) if pixels.nchw else (1, 1, 1, -1)
        chain.add("Mul", np.reshape(pixels.gain, shape).astype(dtype.numpy()))
        chain.add("Add", np.reshape(pixels.offset, shape).astype(dtype.numpy()))
        graph.insert_before(graph[0], chain.nodes)
        for use in uses:
            use.node.replace_input_with(use.idx, chain.value)
        value.type, value.shape = ir.TensorType(ir.DataType.UINT8), ir.Shape(tensor.shape)
