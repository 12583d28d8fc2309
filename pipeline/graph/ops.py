"""The one way to write nodes into a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit

END = 2**31 - 1  # of a slice


class Ops:
    """Writes nodes, as in `op.Add(x, 1.0)`, and then puts them into a graph.

    A Python float becomes a constant of the float type of `node`, and an int or a list of ints an int64 one.
    `reduce`, `squeeze` and `unsqueeze` need the graph's `opset`, as their form depends on it.
    """

    def __init__(
        self, node: ir.Node | None = None, opset: int = 0, usual_float: ir.DataType = ir.DataType.FLOAT
    ) -> None:
        self.tape, self.opset = ir.tape.Tape(), opset
        given = node.inputs if node else ()
        known = (v.dtype for v in given if v is not None and v.dtype and v.dtype.is_floating_point())
        self.dtype = next(known, usual_float)

    def constant(self, given: Any) -> ir.Value:
        if isinstance(given, ir.Value):
            return given
        array = np.asarray(given)
        array = array.astype(self.dtype.numpy()) if array.dtype == np.float64 else array
        return self.tape.initializer(ir.tensor(array), f"constant_{len(self.tape.initializers)}")

    def write(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.several(op_type, 1, *inputs, **attributes)[0]

    def several(self, op_type: str, count: int, *inputs: Any, domain: str = "", **attributes: Any) -> list[ir.Value]:
        """Write a node with `count` outputs."""
        given = [None if value is None else self.constant(value) for value in inputs]
        return list(self.tape.op_multi_out(op_type, given, attributes, num_outputs=count, domain=domain))

    def nodes(self, graph: ir.Graph, scope: str) -> list[ir.Node]:
        """Return the nodes, named under `scope` and ready to insert. The constants are added to the graph."""
        for value in self.tape.initializers:
            assert value.const_value is not None
            value.name = value.const_value.name = f"{scope}/{value.name}"
            graph.register_initializer(value)
        for number, node in enumerate(self.tape.nodes):
            node.name = f"{scope}/{node.op_type}_{number}"
            for index, value in enumerate(node.outputs):
                value.name = f"{node.name}:{index}"
        return list(self.tape.nodes)

    def insert_before(self, node: ir.Node, scope: str | None = None) -> None:
        assert isinstance(node.graph, ir.Graph)
        node.graph.insert_before(node, self.nodes(node.graph, scope or str(node.name)))

    def insert_after(self, value: ir.Value, scope: str) -> None:
        assert isinstance(value.graph, ir.Graph)
        edit.place_after(value.graph, value, self.nodes(value.graph, scope))

    def pass_on(self, value: ir.Value, result: ir.Value, scope: str) -> None:
        """Insert the nodes that make `result` from a value, and let its other readers take that instead."""
        own = set(self.tape.nodes)
        for use in [use for use in value.uses() if use.node not in own]:
            use.node.replace_input_with(use.idx, result)
        self.insert_after(value, scope)

    def replace(self, node: ir.Node, results: Sequence[ir.Value], old: Sequence[ir.Value] | None = None) -> None:
        """Take a node's place. The results take the names and types of its outputs, or of those in `old`."""
        graph = node.graph
        assert isinstance(graph, ir.Graph)
        nodes = self.nodes(graph, str(node.name))
        ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, old or node.outputs, results)

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return functools.partial(self.write, op_type)

    def _with_axes(self, op_type: str, input_from: int, x: Any, axes: Sequence[int], **attributes: int) -> ir.Value:
        assert self.opset
        write = functools.partial(self.write, op_type)
        return write(x, list(axes), **attributes) if self.opset >= input_from else write(x, axes=axes, **attributes)

    def reduce(self, kind: str, x: ir.Value, *axes: int, keepdims: int = 0) -> ir.Value:
        return self._with_axes(f"Reduce{kind}", 13 if kind == "Sum" else 18, x, axes, keepdims=keepdims)

    def unsqueeze(self, x: Any, *axes: int) -> ir.Value:
        return self._with_axes("Unsqueeze", 13, x, axes) if axes else x

    def squeeze(self, x: ir.Value, *axes: int) -> ir.Value:
        return self._with_axes("Squeeze", 13, x, axes)

    def slice(self, x: ir.Value, axis: int, start: int, end: int = END) -> ir.Value:
        return self.Slice(x, [start], [end], [axis])

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        return self.Gather(self.Shape(x), axis)

    def positions(self, x: ir.Value, axis: int) -> ir.Value:
        return self.Range(0, self.size(x, axis), 1)

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return x if x.dtype == dtype else self.Cast(x, to=int(dtype))

    def add(self, x: ir.Value, *optional: ir.Value | None) -> ir.Value:
        for other in optional:
            x = x if other is None else self.Add(x, other)
        return x
