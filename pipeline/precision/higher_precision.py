"""Take chosen nodes of a converted graph back to a higher precision."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.graph import edit, upcast

Weights = dict[tuple[str, int], ir.TensorProtocol]  # by the name of a node and the number of its input
_PAIR = ("QuantizeLinear", "DequantizeLinear")


def float32_weights(model: ir.Model) -> Weights:
    """Remember the weights before they are rounded."""
    found = (
        ((str(node.name), index), ir.convenience.get_const_tensor(value))
        for node in model.graph
        for index, value in enumerate(node.inputs)
        if value is not None
    )
    return {place: tensor for place, tensor in found if tensor is not None and tensor.dtype == ir.DataType.FLOAT}


def _source(value: ir.Value | None, op_type: str) -> ir.Value | None:
    """Return what a value was made from, if a node of this type made it."""
    node = None if value is None else value.producer()
    return node.inputs[0] if node is not None and node.op_type == op_type else None


def _unquantized(value: ir.Value | None) -> ir.Value | None:
    return _source(_source(value, "DequantizeLinear"), "QuantizeLinear")


def is_quantized(node: ir.Node) -> bool:
    """Whether a node reads a dequantized value. One that multiplies must read two, or TensorRT uses floats."""
    reads = [_source(value, "DequantizeLinear") is not None for value in node.inputs[:2]]
    return node.op_type not in _PAIR and (all if node.op_type in edit.MATMULS_AND_CONVS else any)(reads)


def dequantize(model: ir.Model, names: Collection[str]) -> None:
    """Let nodes read their inputs from before the Q/DQ pairs."""
    for node in model.graph:
        for index, value in enumerate(node.inputs if node.name in names else ()):
            if (plain := _unquantized(value)) is not None:
                node.replace_input_with(index, plain)
    passes.RemoveUnusedNodesPass()(model)


def to_float32(model: ir.Model, names: Collection[str], weights: Weights) -> None:
    """Make nodes compute in float32, on their original weights, with no rounding between neighbours."""
    graph, added = model.graph, set()
    for node in [node for node in graph if node.name in names and upcast.is_half(node)]:
        for index, value in enumerate(node.inputs):
            exact, rounded = weights.get((str(node.name), index)), value and ir.convenience.get_const_tensor(value)
            if exact is not None and rounded is not None and rounded.shape == exact.shape:
                name = f"{node.name}/fp32_weight_{index}"
                graph.register_initializer(weight := ir.tape.Tape().initializer(ir.tensor(exact.numpy(), name=name)))
                node.replace_input_with(index, weight)
        added.update(upcast.upcast(node, f"{node.name}/fp32"))
    for up in [node for node in graph if node.op_type == "Cast" and node.outputs[0].dtype == ir.DataType.FLOAT]:
        half, result = up.inputs[0], up.outputs[0]
        wide = _source(half, "Cast")
        if half is None or wide is None or wide.dtype != ir.DataType.FLOAT or not {up, half.producer()} & added:
            continue
        if half.dtype in upcast.HALVES:
            up.replace_input_with(0, wide)
            if not result.is_graph_output():
                ir.convenience.replace_all_uses_with(result, wide)
    passes.RemoveUnusedNodesPass()(model)
