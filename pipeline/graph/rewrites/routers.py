"""The choice of experts for each token, in a form whose indices TensorRT-RTX 1.4 gets right."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, attributes, inputs, rank, static_size


def _has_merged_rows(matrix: ir.Value) -> bool:
    """Whether its rows come from several axes that were made one, as the batch and the sequence are for a router."""
    while (node := matrix.producer()) and (source := edit.input_at(node, 0)) is not None:
        if rank(source) != 2:
            is_merged = source.shape and matrix.shape and source.shape[0] != matrix.shape[0]
            return bool(is_merged) and node.op_type in ("Flatten", "Reshape") and static_size(matrix, 0) is None
        matrix = source
    return False


def _in_three_axes(node: ir.Node, op: Ops) -> list[ir.Value] | None:
    scores, *count = inputs(node, len(node.inputs))
    axis = node.attributes.get_int("axis", -1 if node.op_type == "TopK" else 0)
    if rank(scores) != 2 or axis not in (1, -1) or not _has_merged_rows(scores):
        return None
    given, own = [op.unsqueeze(scores, 0), *count], attributes(node, "axis")
    return [op.squeeze(x, 0) for x in op.several(node.op_type, len(node.outputs), *given, axis=2, **own)]


class RankInThreeAxes(Lowering):
    """Give the scores a first axis of size 1."""

    rules: ClassVar[dict[str, Rule]] = dict.fromkeys(("ArgMax", "ArgMin", "TopK"), _in_three_axes)
    replaces_weights = True  # it adds constants, which the graph that a refit reads would lack

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        if any(node.op_type in self.rules for node in model.graph):
            edit.infer_types(model)
            yield from super().rewrite(model)
