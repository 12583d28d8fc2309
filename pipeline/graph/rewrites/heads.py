"""The merge of attention's heads over an image, in a form that TensorRT-RTX 1.4 gets right."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import ClassVar

import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, inputs, rank


def _source(node: ir.Node) -> ir.Node | None:
    """Return the node that makes the first input. Casts lie between where repair keeps some nodes in fp32."""
    before: ir.Node | None = inputs(node, 1)[0].producer()
    if before and before.op_type == "Cast" and ir.DataType(before.attributes.get_int("to", 0)).is_floating_point():
        return _source(before)
    return before


def _attended(transpose: ir.Node) -> ir.Value | None:
    """Return the matmul's result, if this moves its heads behind tokens that a Reshape has laid out as a grid."""
    order = list(transpose.attributes.get_ints("perm", ()))
    if len(order) < 5 or order != [0, *range(2, len(order) - 1), 1, len(order) - 1]:
        return None
    grid = _source(transpose)
    product = _source(grid) if grid and grid.op_type == "Reshape" else None
    return product.outputs[0] if product and product.op_type == "MatMul" else None


def _heads_first(node: ir.Node, op: Ops) -> ir.Value | None:
    product, (given,) = _attended(node), inputs(node, 1)
    sizes = list(given.shape or ())[1:]
    if product is None or not sizes or not all(isinstance(size, int) for size in sizes):
        return None
    heads, *grid, width = sizes
    by_head = [heads, math.prod(grid), width]
    is_by_head = rank(product) == 4 and list(product.shape or ())[1:] == by_head
    x = product if is_by_head else op.Reshape(product, [-1, *by_head])
    merged = op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [-1, *grid, heads, width])
    return merged if product.dtype == given.dtype else op.cast(merged, given.dtype)


class MergeHeadsFirst(Lowering):
    """Transpose while the tokens are one axis. Otherwise the fused attention is wrong, as in SAM's encoder."""

    rules: ClassVar[dict[str, Rule]] = {"Transpose": _heads_first}
    replaces_weights = True  # it adds constants, which the graph that a refit reads would lack

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        if any(_attended(node) is not None for node in model.graph if node.op_type == "Transpose"):
            edit.infer_types(model)
            yield from super().rewrite(model)
