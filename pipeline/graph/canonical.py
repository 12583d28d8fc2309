"""Give equal models equal bytes: no stack traces, no paths, and no names that change from run to run."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.graph import edit
from pipeline.runtime.manifest import Tensor


def strip_metadata(model: ir.Model) -> None:
    holders: list[ir.Model | ir.Graph | ir.Node | ir.Value]
    holders = [model, *model.graphs(), *model.graph.all_nodes(), *edit.values(model)]
    for holder in holders:
        holder.doc_string = None
        holder.metadata_props.clear()


def rename_by_position(model: ir.Model, scope: Callable[[ir.Node], str]) -> None:
    """Order the graph by a walk from its outputs, and name everything inside by its place in that walk.

    A node's name starts with its `scope`: the module or layer that it came from.
    """
    counts = {"node": 0, "weight": 0, "graph": 0}

    def take(kind: str) -> int:
        counts[kind] += 1
        return counts[kind] - 1

    def visit(graph: ir.Graph) -> None:
        number = take("graph")
        graph.name = f"graph_{number}"
        for index, value in enumerate(graph.inputs if number else ()):
            value.name = f"{graph.name}_input_{index}"
        nodes, weights = _walk(graph)
        for node in list(graph):
            graph.remove(node)
        graph.extend(nodes)
        graph.initializers.clear()
        for value in weights:
            assert value.const_value is not None
            value.name = value.const_value.name = f"weight_{take('weight')}"
            graph.register_initializer(value)
        for node in nodes:
            node.name = "/".join(filter(None, [scope(node), f"{node.op_type}_{take('node')}"]))
            for index, value in enumerate(node.outputs):
                if value.name and (number or not value.is_graph_output()):
                    value.name = f"{node.name}:{index}"
            for name in sorted(node.attributes):
                attribute = node.attributes[name] = node.attributes.pop(name)
                if attribute.type == ir.AttributeType.GRAPH:
                    visit(attribute.as_graph())
                elif attribute.type == ir.AttributeType.TENSOR:
                    attribute.value.name = ""

    passes.RemoveUnusedNodesPass()(model)
    visit(model.graph)


def _needs(node: ir.Node) -> Iterable[ir.Value | None]:
    """Yield what a node reads, through its subgraphs too."""
    yield from node.inputs
    for name in sorted(node.attributes):
        if node.attributes[name].type == ir.AttributeType.GRAPH:
            subgraph = node.attributes[name].as_graph()
            yield from subgraph.outputs
            for inner in _walk(subgraph)[0]:
                yield from _needs(inner)


def _walk(graph: ir.Graph) -> tuple[list[ir.Node], list[ir.Value]]:
    """Return a graph's nodes, each after those it reads, and its weights in the order that they are met."""
    nodes: list[ir.Node] = []
    weights: dict[ir.Value, None] = {}
    entered: set[ir.Node] = set()
    stack: list[ir.Node | ir.Value | None] = [*reversed(graph.outputs)]
    while stack:
        item = stack.pop()
        if isinstance(item, ir.Node):
            nodes.append(item)
        elif item is not None and item.graph is graph:
            node = item.producer()
            if item.is_initializer():
                weights[item] = None
            elif node is not None and node not in entered:
                entered.add(node)
                stack += [node, *reversed(list(_needs(node)))]
    return nodes, list(weights)


def rename_ends(model: ir.Model, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
    """Give inputs and outputs their true names. `inputs` maps old names to new; `outputs` maps new names to old."""
    graph = model.graph
    produced = {value.name: value for value in graph.outputs}
    graph.outputs.clear()
    for value in graph.inputs:
        value.name = inputs[str(value.name)]
    for name, old in outputs.items():
        # An Identity each, because one tensor can be two outputs, or an input and an output.
        node = ir.node("Identity", [produced[old]])
        node.outputs[0].name, node.outputs[0].type = name, produced[old].type
        node.outputs[0].shape = produced[old].shape
        graph.append(node)
        graph.outputs.append(node.outputs[0])


def part_outputs_from_inputs(model: ir.Model) -> None:
    """An engine cannot give an input back under the same name, so that output gets `_out` after it."""
    graph = model.graph
    for index, value in enumerate(graph.outputs):
        if value.is_graph_input():
            copy = ir.Value(name=f"{value.name}_out", type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy]))
            graph.outputs[index] = copy


def conform(model: ir.Model, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> None:
    """Declare exactly these inputs and outputs, and forget all other shapes, which exporters often leave wrong."""
    graph = model.graph
    passes.RemoveInitializersFromInputsPass()(model)
    had_inputs, had_outputs = ({value.name: value for value in end} for end in (graph.inputs, graph.outputs))
    for value in edit.values(model):
        if not value.is_initializer():
            is_end = value.is_graph_input() or value.is_graph_output()
            value.shape = ir.Shape([None] * len(value.shape)) if is_end and value.shape is not None else None
    graph.inputs.clear()
    for tensor in inputs:
        # An exporter drops an input that the model ignores, but callers will still pass it.
        value = had_inputs.get(tensor.name) or ir.val(tensor.name, ir.DataType.from_numpy(np.dtype(tensor.dtype)))
        value.shape = ir.Shape(tensor.shape)
        graph.inputs.append(value)
    graph.outputs.clear()
    for tensor in outputs:
        value = had_outputs[tensor.name]
        value.shape = ir.Shape([None] * len(tensor.shape if value.shape is None else value.shape))
        graph.outputs.append(value)
    passes.RemoveUnusedNodesPass()(model)
    edit.name_nodes(model)
    passes.NameFixPass()(model)
    graph.name = graph.name or "model"
    strip_metadata(model)
