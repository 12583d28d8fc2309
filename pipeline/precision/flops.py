"""Count the FLOPs of each node on one batch, to say how much of a model runs in low precision."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from pipeline.graph import cpu, edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites import preparing
from pipeline.runtime.manifest import Arrays

_RECURRENT = ("LSTM", "GRU", "RNN")
_FREE = preparing.MOVES_DATA | {"Cast", "Constant", "Shape", "Size", "QuantizeLinear", "DequantizeLinear"}


def count(model: ir.Model, feed: Arrays) -> dict[str, int]:
    """Return the multiply-adds of each matmul or convolution, and the elements of each other node on floats.

    Its types must have been inferred. This uses up `model`.
    """
    graph = model.graph
    nodes = [node for node in graph if node.op_type not in _FREE and any(map(_is_float, node.inputs))]
    values = [value for node in nodes for value in (*node.inputs[:2], _result(node)) if value is not None]
    shapes = {v: tuple(v.const_value.shape.numpy()) for v in values if v.const_value is not None}
    if probes := list(dict.fromkeys(value for value in values if value not in shapes)):
        graph.outputs.clear()
        for number, value in enumerate(probes):
            (shape := (op := Ops()).Shape(value)).dtype = ir.DataType.INT64
            op.insert_after(value, f"flops_{number}")
            graph.outputs.append(shape)
        shapes |= dict(zip(probes, (tuple(a.tolist()) for a in cpu.Runner(model)(feed).values()), strict=True))
    return {str(node.name): _of_node(node, shapes) for node in nodes}


def is_countable(model: ir.Model) -> bool:
    """Whether all the matmuls and convolutions are outside loops and branches, whose work depends on the data."""
    nested = (node for node in model.graph.all_nodes() if node.graph is not model.graph)
    return not any(node.op_type in (*edit.MATMULS_AND_CONVS, *_RECURRENT) for node in nested)


def _result(node: ir.Node) -> ir.Value:
    return next(value for value in node.outputs if value.name)


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def _of_node(node: ir.Node, shapes: Mapping[ir.Value, tuple[int, ...]]) -> int:
    first, *rest = (shapes[value] for value in node.inputs[:2] if value is not None)
    result = math.prod(shapes[_result(node)])
    if node.op_type == "Conv":
        return result * math.prod(rest[0][1:])
    if node.op_type == "ConvTranspose":
        return math.prod(first) * math.prod(rest[0][1:])
    if node.op_type in ("MatMul", "Gemm"):
        return result * first[0 if node.attributes.get_int("transA", 0) else -1]
    if node.op_type == "Einsum" and rest:  # exact where each axis is in two of the three tensors
        return math.isqrt(math.prod(first) * math.prod(rest[0]) * result)
    if node.op_type in _RECURRENT:
        directions, gates, width = rest[0]
        return math.prod(first[:-1]) * directions * gates * (width + shapes[_result(node)][-1])
    return max(result, math.prod(first))


def share(costs: Mapping[str, int], names: Iterable[str]) -> float:
    """Return the share of all FLOPs that some nodes do."""
    return sum(costs.get(name, 0) for name in names) / max(sum(costs.values()), 1)
