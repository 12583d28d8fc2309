"""Small steps that graph rewrites share."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes


def values(model: ir.Model) -> Iterator[ir.Value]:
    """Yield every value, those of subgraphs too."""
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def label(node: ir.Node) -> str:
    return f"{node.op_type} node '{node.name}'"


def cast(value: ir.Value, dtype: ir.DataType, name: str) -> ir.Node:
    """Return a Cast of a value, not yet in a graph."""
    node = ir.node("Cast", [value], {"to": int(dtype)}, name=name)
    node.outputs[0].name, node.outputs[0].dtype = name, dtype
    return node


def constant(value: ir.Value | None) -> Any:
    """Return a value's array where it is a constant, and otherwise None."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def infer_types(model: ir.Model) -> None:
    """Fill in every type and shape that ONNX can work out."""
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
