"""Find the nodes that must stay in float32 before any search, as fp16 lacks the range or the digits for them."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from pipeline.graph import edit, lint

# Real inputs may be larger than the samples, so a tensor must stay a factor of 4 below fp16's largest value.
LARGEST = 65504 / 4
_SMALLEST = 2**-14  # that is normal
_AFTER_THE_MEAN = (("Add",), ("Sqrt",), ("Reciprocal",), ("Div", "Mul"), ("Mul",))  # each may be missing


def beyond_fp16(model: ir.Model, peaks: Mapping[str, float]) -> dict[str, str]:
    """Return each node that reads or writes a tensor near the end of fp16's range, with the reason.

    A residual stream that grows so large is kept from its start, which takes no more kernels.
    """
    found = {}
    for node in model.graph:
        peak = max((peaks.get(str(v.name), 0.0) for v in (*node.inputs, *node.outputs) if v is not None), default=0.0)
        if peak > LARGEST:
            found[str(node.name)] = f"its values reach {peak:.3g}"
    for node in filter(_is_residual, reversed(model.graph)):
        if any(_is_residual(later) and later.name in found for later in node.successors()):
            found.setdefault(str(node.name), "it adds to a residual stream that is in fp32 later on")
    return found


def _is_residual(node: ir.Node) -> bool:
    return node.op_type == "Add" and all(edit.constant(value) is None for value in node.inputs)


def below_fp16(model: ir.Model, peaks: Mapping[str, float]) -> dict[str, str]:
    """Return each node that reads or writes an activation all of whose values are subnormal in fp16.

    Most of these do no harm, as in a branch that training has switched off. So they are only suspects, for repair.
    """
    found = {}
    for node in model.graph:
        activations = (v for v in (*node.inputs, *node.outputs) if v is not None and edit.constant(v) is None)
        if (peak := min((peaks.get(str(v.name)) or 1 for v in activations), default=1)) < _SMALLEST:
            found[str(node.name)] = f"its values stay below {peak:.2g}, where fp16 underflows"
    return found


def rankings(model: ir.Model, ends_in_nms: bool = False) -> dict[str, str]:
    """Return each NonMaxSuppression and each router, with the nodes between them and the matmuls before.

    Scores that differ can round to one fp16 value, and NMS sets its classes apart by adding thousands to the boxes.
    """

    def with_light_ancestors(nodes: set[ir.Node]) -> set[ir.Node]:
        for node in reversed(model.graph):
            if node.op_type not in (*edit.MATMULS_AND_CONVS, "Shape") and not nodes.isdisjoint(node.successors()):
                nodes.add(node)
        return nodes

    choices = with_light_ancestors(set(lint.choices_inside(model)))
    routers = {before for node in choices for before in node.predecessors() if before.op_type in ("Gemm", "MatMul")}
    last = {node for node in model.graph if ends_in_nms and any(value.is_graph_output() for value in node.outputs)}
    last = {node for node in last if node.op_type not in edit.MATMULS_AND_CONVS}
    found = with_light_ancestors(
        choices | routers | last | {n for n in model.graph if n.op_type == "NonMaxSuppression"}
    )
    return {str(node.name): "it leads to a choice that rounding would change" for node in model.graph if node in found}


def angles(model: ir.Model) -> dict[str, str]:
    """Return each Sin and Cos of angles that are worked out from integers alone, with the nodes that do so.

    In a rotary embedding an angle grows with the position, and from 1,024 fp16 rounds it to whole radians.
    """
    found: set[ir.Node] = set()
    for last in (node for node in model.graph if node.op_type in ("Cos", "Sin")):
        nodes, left, has_floats = {last}, [last], False
        while left and not has_floats:
            node = left.pop()
            floats = [
                v for v in node.inputs if v is not None and v.dtype == ir.DataType.FLOAT and edit.constant(v) is None
            ]
            has_floats = node.op_type == "Gather" or any(value.is_graph_input() for value in floats)
            left += (earlier := {producer for value in floats if (producer := value.producer())} - nodes)
            nodes |= earlier
        found |= set() if has_floats else nodes
    return {
        str(node.name): "it computes an angle that grows with the position" for node in model.graph if node in found
    }


def variances(model: ir.Model) -> dict[str, str]:
    """Return the nodes of each weight * x / sqrt(mean(x²) + epsilon), as in an RMSNorm that is written out.

    The square overflows from |x| = 256, which an input unlike the samples can reach, and it then zeroes a whole row.
    The nodes after the root cost nothing in fp32, as TensorRT makes one kernel of them all.
    """
    found = []
    for mean in model.graph:
        square = mean.inputs[0].producer() if mean.op_type == "ReduceMean" and mean.inputs[0] is not None else None
        if square and _is_square(square):
            found += [square, last := mean]
            for kinds in _AFTER_THE_MEAN:
                if len(after := last.successors()) == 1 and after[0].op_type in kinds:
                    found.append(last := after[0])
    return {str(node.name): "it is part of a normalization" for node in found}


def epsilons(model: ir.Model) -> dict[str, str]:
    """Return the nodes of each x / (y + epsilon) whose epsilon is subnormal in fp16, as in linear attention.

    The CPU divides by that exactly. TensorRT's fused kernels have given NaN there.
    """
    found = []
    for node in model.graph:
        guard = node.inputs[-1].producer() if node.op_type in ("Div", "Reciprocal") and node.inputs[-1] else None
        terms = map(edit.constant, guard.inputs) if guard and guard.op_type in ("Add", "Clip", "Max") else ()
        if guard and any(term is not None and term.size == 1 and 0 < term.item() < _SMALLEST for term in terms):
            found += [guard, node]
    return {str(node.name): "it divides by an epsilon that is too small for fp16" for node in found}


def _is_square(node: ir.Node) -> bool:
    if node.op_type == "Pow":
        return (exponent := edit.constant(node.inputs[1])) is not None and exponent.size == 1 and exponent.item() == 2
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
