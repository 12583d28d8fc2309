"""Small steps that graph rewrites share."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

MATMULS_AND_CONVS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def values(model: ir.Model) -> Iterator[ir.Value]:
    """Yield every value, those of subgraphs too."""
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def label(node: ir.Node) -> str:
    return f"{node.op_type} node '{node.name}'".replace("\n", "\\n")


def labels(nodes: Sequence[ir.Node]) -> str:
    """Name a group of nodes of one kind."""
    names = " and ".join(f"'{node.name}'" for node in nodes[:2]).replace("\n", "\\n")
    return label(nodes[0]) if len(nodes) == 1 else f"{nodes[0].op_type}: {len(nodes)} nodes, such as {names}"


def name_nodes(model: ir.Model) -> None:
    """Give a name to each node that has none, so that a message can point at it."""
    for index, node in enumerate(model.graph.all_nodes()):
        node.name = node.name or f"{node.op_type}_{index}"


def cast(value: ir.Value, dtype: ir.DataType, name: str) -> ir.Node:
    """Return a Cast of a value, not yet in a graph."""
    node = ir.node("Cast", [value], {"to": int(dtype)}, name=name)
    node.outputs[0].name, node.outputs[0].dtype = name, dtype
    return node


def cast_output(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
    """Give one output of a graph another type, under the same name."""
    name = str(value.name)
    graph.append(node := cast(value, dtype, f"{name}/output"))
    value.name = f"{name}/inner"
    node.outputs[0].name, node.outputs[0].shape = name, value.shape
    graph.outputs[graph.outputs.index(value)] = node.outputs[0]


def place_after(graph: ir.Graph, value: ir.Value, nodes: list[ir.Node]) -> None:
    """Put nodes that read a value as early as can be, so that a run need not hold on to it."""
    if producer := value.producer():
        graph.insert_after(producer, nodes)
    elif len(graph):
        graph.insert_before(graph[0], nodes)
    else:
        graph.extend(nodes)


def only_reader(value: ir.Value, op_type: str) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and readers[0].op_type == op_type and not value.is_graph_output() else None


def constant(value: ir.Value | None) -> Any:
    """Return a value's array where it is a constant, and otherwise None."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def infer_types(model: ir.Model) -> None:
    """Fill in every type and shape that ONNX can work out."""
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)


def add_weight(graph: ir.Graph, tensor: ir.TensorProtocol) -> ir.Value:
    graph.register_initializer(
        value := ir.val(tensor.name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
    )
    return value


def set_input(node: ir.Node, index: int, array: Any, role: str) -> None:
    """Make one input of a node a new constant."""
    graph, name = node.graph, f"{node.name}/{role}"
    assert isinstance(graph, ir.Graph)
    value = add_weight(graph, ir.tensor(array, name=name))
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None
