"""Take chosen nodes of a quantized graph back to floating point."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.graph import edit
from pipeline.graph.rewrites.base import Rewrite

_PAIR = ("QuantizeLinear", "DequantizeLinear")


def _source(value: ir.Value | None, op_type: str) -> ir.Value | None:
    """Return what a value was made from, if a node of this type made it."""
    node = None if value is None else value.producer()
    return node.inputs[0] if node is not None and node.op_type == op_type else None


def is_quantized(node: ir.Node) -> bool:
    """Whether a node reads a dequantized value. A matmul or a convolution must read two, or TensorRT uses floats."""
    reads = [_source(value, "DequantizeLinear") is not None for value in node.inputs[:2]]
    return node.op_type not in _PAIR and (all if node.op_type in edit.MATMULS_AND_CONVS else any)(reads)


class RemoveQuantization(Rewrite):
    """Let some nodes read their inputs from before the Q/DQ pairs."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for node in model.graph:
            for index, value in enumerate(node.inputs if node.name in self._names else ()):
                if (plain := _source(_source(value, "DequantizeLinear"), "QuantizeLinear")) is not None:
                    node.replace_input_with(index, plain)
                    yield node.name
        passes.RemoveUnusedNodesPass()(model)
