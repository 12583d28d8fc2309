"""Other forms of a transformer's layers. Which one is fastest depends on the backend."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rewrite, Rule, static_size

_HEADS_FIRST, _KEYS = (0, 2, 1, 3), (0, 2, 3, 1)
_SLOPE, _CUBE = math.sqrt(2 / math.pi), 0.044715  # erf(x / √2) is within 4e-4 of tanh(slope * (x + cube * x³))
# GELU is within 4e-5 of x * sigmoid(x * p(x²)). The terms of p are exact in fp16, and it holds up to this square.
_TERMS, _LARGEST_SQUARE = (1.5947265625, 0.07427978515625, -0.000736236572265625), 48.0


class _Projection(NamedTuple):
    weight: Any  # [width, heads, head size]
    bias: Any
    leading: tuple[int, int]  # what the Reshape makes of the batch and the sequence
    end: ir.Node  # the Transpose


def _projection(matmul: ir.Node) -> _Projection | None:
    """Match a MatMul, an optional Add, a Reshape into heads and their Transpose."""
    weight = edit.constant(matmul.inputs[1]) if matmul.op_type == "MatMul" else None
    if weight is None or weight.ndim != 2:
        return None
    add = edit.only_reader(matmul.outputs[0], "Add")
    reshape = edit.only_reader((add or matmul).outputs[0], "Reshape")
    if not reshape or not (end := edit.only_reader(reshape.outputs[0], "Transpose")):
        return None
    biases = [b for b in map(edit.constant, add.inputs) if b is not None] if add else [np.zeros_like(weight[0])]
    shape, split = matmul.outputs[0].shape, reshape.outputs[0]
    if tuple(end.attributes.get_ints("perm", ())) not in (_HEADS_FIRST, _KEYS) or not shape or len(shape) != 3:
        return None
    size, heads = static_size(split, 3), static_size(split, 2)
    is_one_row = bool(heads) and static_size(split, 0) == 1 != shape[0]  # inference can lose a fixed batch of one
    kept = () if is_one_row else zip(shape[:2], (split.shape or [None] * 2)[:2], strict=False)
    if end.outputs[0].is_graph_output() or any(isinstance(b, int) and a != b for a, b in kept):
        return None
    if not size or weight.shape[1] != size * (heads or weight.shape[1] // size) or len(biases) != 1:
        return None
    if biases[0].shape != weight.shape[1:]:
        return None
    leading = (1, -1) if is_one_row else (0, 0)
    return _Projection(weight.reshape(len(weight), -1, size), biases[0].reshape(-1, size), leading, end)


class FuseQkv(Rewrite):
    """Make the queries, keys and values with one matmul, whose columns go head by head.

    TensorRT joins the three matmuls itself, but then transposes each result in a kernel of its own.
    """

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        edit.infer_types(model)
        for source in list(edit.values(model)):
            readers = [node for node in source.consumers() if node.inputs[0] is source and node.graph is model.graph]
            found = list(filter(None, map(_projection, readers)))
            if len(found) < 2 or len({(part.weight.shape, part.leading) for part in found}) > 1:
                continue
            op, (width, heads, size) = (
                Ops(readers[0], model.opset_imports[""]),
                found[0].weight.shape,
            )
            weight = np.concatenate([part.weight for part in found], axis=-1).reshape(width, -1)
            bias = np.concatenate([part.bias for part in found], axis=-1).reshape(-1)
            together = op.Reshape(
                op.Add(op.MatMul(source, weight), bias), [*found[0].leading, heads, len(found) * size]
            )
            together = op.Transpose(together, perm=_HEADS_FIRST)
            for number, part in enumerate(found):
                own = op.slice(together, 3, number * size, (number + 1) * size)
                is_keys = tuple(part.end.attributes.get_ints("perm", ())) == _KEYS
                part.end.outputs[0].replace_all_uses_with(op.Transpose(own, perm=[0, 1, 3, 2]) if is_keys else own)
            op.insert_after(source, f"{source.name}/qkv")
            yield source.name
        passes.RemoveUnusedNodesPass()(model)


def _gelu_input(erf: ir.Node | None) -> ir.Value | None:
    """Return the x of erf(x / √2)."""
    scaling = erf.inputs[0].producer() if erf and erf.op_type == "Erf" and erf.inputs[0] is not None else None
    if not scaling or scaling.op_type not in ("Div", "Mul") or (by := edit.constant(scaling.inputs[1])) is None:
        return None
    wanted = math.sqrt(2 if scaling.op_type == "Div" else 0.5)
    return scaling.inputs[0] if by.size == 1 and math.isclose(float(by.item()), wanted, rel_tol=4e-3) else None


def _sigmoid(op: Ops, x: ir.Value) -> ir.Value:
    """With two terms, as in the tanh form, the error is the largest in a trained fp16 model such as mpnet."""
    square, (first, second, third) = op.Min(op.Mul(x, x), _LARGEST_SQUARE), _TERMS
    return op.Sigmoid(op.Mul(x, op.Add(op.Mul(square, op.Add(op.Mul(square, third), second)), first)))


def _erf_plus_one(node: ir.Node, op: Ops) -> ir.Value | None:
    x, one = _gelu_input(node.inputs[0].producer() if node.inputs[0] else None), edit.constant(node.inputs[1])
    return op.Mul(_sigmoid(op, x), 2.0) if x is not None and one is not None and (one == 1).all() else None


def _erf(node: ir.Node, op: Ops) -> ir.Value | None:
    x = _gelu_input(node)
    return None if x is None else op.Tanh(op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), _CUBE)), _SLOPE))


def _gelu_with_sigmoid(node: ir.Node, op: Ops) -> ir.Value | None:
    is_exact = node.attributes.get_string("approximate") != "tanh"
    return op.Mul(x, _sigmoid(op, x)) if is_exact and (x := node.inputs[0]) is not None else None


def _gelu_with_tanh(node: ir.Node, op: Ops) -> ir.Value | None:
    return None if node.attributes.get_string("approximate") == "tanh" else op.Gelu(*node.inputs, approximate="tanh")


class GeluWithSigmoid(Lowering):
    """TensorRT-RTX then runs GELU apart from the matmul before it, which at large batches is faster than fused."""

    rules: ClassVar[dict[str, Rule]] = {"Add": _erf_plus_one, "Gelu": _gelu_with_sigmoid}


class GeluWithTanh(Lowering):
    """A coarser approximation, which full TensorRT's matmuls have built in."""

    rules: ClassVar[dict[str, Rule]] = {"Erf": _erf, "Gelu": _gelu_with_tanh}
