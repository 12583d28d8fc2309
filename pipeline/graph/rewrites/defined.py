"""Operators that TensorRT lacks or misreads, and that ONNX defines in terms of simpler ones."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from pipeline.graph import edit, functions
from pipeline.graph.rewrites.base import Rewrite

_LACKING = frozenset(
    ("CausalConvWithState", "CenterCropPad", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "SwiGLU", "Swish")
)


def _is_needed(node: ir.Node) -> bool:
    if node.op_type == "Attention":
        return edit.input_at(node, 6) is not None  # `nonpad_kv_seqlen` is ignored
    return node.op_type in _LACKING or (node.op_type == "SpaceToDepth" and node.attributes.get_string("mode") == "CRD")


class ExpandFunctions(Rewrite):
    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        while nodes := functions.expand(
            model, [n for n in model.graph.all_nodes() if _is_needed(n) and functions.has_body(n)]
        ):
            yield from (node.name for node in nodes)
