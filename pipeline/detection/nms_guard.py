"""torchvision skips NonMaxSuppression in an If when there are no boxes. The operator needs no such guard."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.graph import edit
from pipeline.graph.rewrites.base import Rewrite


def _guarded(node: ir.Node) -> ir.Graph | None:
    """Return the branch with the NMS, if the other one gives an empty list when a tensor has no elements."""
    test = node.inputs[0].producer() if node.op_type == "If" and node.inputs[0] is not None else None
    while test and test.op_type == "Cast" and test.inputs[0] is not None:
        test = test.inputs[0].producer()
    if not test or test.op_type != "Equal" or (count := edit.constant(test.inputs[1])) is None or count.any():
        return None
    counted = test.inputs[0].producer() if test.inputs[0] is not None else None
    of_a_shape = (
        counted and counted.op_type == "ReduceProd" and [n.op_type for n in counted.predecessors()][:1] == ["Shape"]
    )
    if not (of_a_shape or (counted and counted.op_type == "Size")):
        return None
    empty, full = (node.attributes[name].as_graph() for name in ("then_branch", "else_branch"))
    gives_nothing = all((array := edit.constant(value)) is not None and not array.size for value in empty.outputs)
    return full if gives_nothing and any(inner.op_type == "NonMaxSuppression" for inner in full) else None


class RemoveNmsGuards(Rewrite):
    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        graph = model.graph
        for node in list(graph):
            if (branch := _guarded(node)) is None:
                continue
            nodes, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
            branch.outputs.clear()
            branch.initializers.clear()
            branch.remove(nodes)
            for weight in weights:
                weight.name = f"{node.name}/{weight.name}"
                graph.register_initializer(weight)
            ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, results)
            passes.RemoveUnusedNodesPass()(model)
            passes.NameFixPass()(model)
            yield node.name
