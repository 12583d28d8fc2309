"""Attention's relative positions over an image, in a form that TensorRT-RTX 1.4 computes faster."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, inputs

_SIDES = range(32, 129, 8)  # smaller grids gain nothing, and the matmul's work grows with the sides


def _term(value: ir.Value) -> ir.Value | None:
    """Return the product that this unsqueezes. A mask would not do, as infinity times zero is NaN."""
    node = value.producer()
    if node is None or node.op_type != "Unsqueeze" or value.dtype != ir.DataType.FLOAT16:
        return None
    product = (term := inputs(node, 1)[0]).producer()
    return term if product and product.op_type in ("Einsum", "MatMul") else None


def _as_a_matmul(node: ir.Node, op: Ops) -> ir.Value | None:
    """[..., rows, 1] + [..., 1, columns] is both side by side, times a matrix that picks one of each."""
    first, second = inputs(node, 2)
    terms = [term for term in map(_term, (first, second)) if term is not None]
    shape: list[Any] = list(node.outputs[0].shape or ())
    if len(shape) < 3 or len(terms) < 2 or not all(isinstance(size, int) for size in shape[1:]):
        return None
    *queries, rows, columns = shape
    wanted = [*queries, rows, 1], [*queries, 1, columns], [*queries, rows], [*queries, columns]
    is_a_grid = all(list(value.shape or ()) == own for value, own in zip((first, second, *terms), wanted, strict=True))
    if not (is_a_grid and rows in _SIDES and columns in _SIDES):
        return None
    picks = np.concatenate([np.eye(rows).repeat(columns, axis=1), np.tile(np.eye(columns), rows)])
    both = op.Reshape(op.Concat(*terms, axis=-1), [-1, rows + columns])
    return op.Reshape(op.MatMul(both, picks), [-1, *shape[1:]])


class GridBiasAsMatMul(Lowering):
    """SAM adds a term for each key's row to one for its column. RTX's kernel for that is slower than the attention."""

    rules: ClassVar[dict[str, Rule]] = {"Add": _as_a_matmul}
    replaces_weights = True  # it adds constants, which the graph that a refit reads would lack

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        def unsqueezes(node: ir.Node) -> bool:
            return node.op_type == "Add" and [own.op_type for own in node.predecessors()] == ["Unsqueeze"] * 2

        if any(map(unsqueezes, model.graph)):
            edit.infer_types(model)
            yield from super().rewrite(model)
