"""The base of the passes that replace one node at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.graph import edit
from pipeline.graph.passes import Rewrite

END = 2**31 - 1  # of a slice


class Ops:
    """Writes a node's replacement, as in `op.Add(x, 1.0)`, in the form that the graph's opset has.

    A Python float becomes a constant of the node's own float type, and an int or a list of ints an int64 one.
    """

    def __init__(self, node: ir.Node | None, opset: int, usual_float: ir.DataType) -> None:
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
        return self.tape.op(op_type, [None if given is None else self.constant(given) for given in inputs], attributes)

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return functools.partial(self.write, op_type)

    def _with_axes(self, op_type: str, input_from: int, x: Any, axes: Sequence[int], **attributes: int) -> ir.Value:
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


# It returns the values that stand for the node's outputs, or None to leave the node as it is.
Rule = Callable[[ir.Node, Ops], ir.Value | Sequence[ir.Value | None] | None]


def inputs(node: ir.Node, count: int) -> list[Any]:
    """Return so many inputs, with None for those that are left out."""
    return [edit.input_at(node, index) for index in range(count)]


def attributes(node: ir.Node, *left_out: str) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items() if name not in left_out}


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def static_size(value: ir.Value, axis: int) -> int | None:
    return size if value.shape is not None and isinstance(size := value.shape[axis], int) else None


class Lowering(Rewrite):
    """Types must have been inferred. It goes on while it gets anywhere, as a replacement can reveal more shapes."""

    rules: ClassVar[Mapping[str, Rule]]  # by operator, with its domain and a dot in front unless that is ONNX's

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        while changed := list(self._once(model)):
            yield from changed
            passes.RemoveUnusedNodesPass()(model)
            passes.RemoveUnusedOpsetsPass()(model)
            passes.NameFixPass()(model)
            edit.infer_types(model)

    def _once(self, model: ir.Model) -> Iterator[str | None]:
        weights = [v.const_value for v in model.graph.initializers.values() if v.const_value is not None]
        largest = max((t for t in weights if t.dtype.is_floating_point()), key=lambda t: t.size, default=None)
        for node in list(model.graph.all_nodes()):
            if rule := self.rules.get(f"{node.domain}.{node.op_type}".lstrip(".")):
                op = Ops(node, model.opset_imports.get("", 1), ir.DataType.FLOAT if largest is None else largest.dtype)
                if (found := rule(node, op)) is not None and _replace(node, op, found):
                    yield node.name


def _replace(node: ir.Node, op: Ops, found: ir.Value | Sequence[ir.Value | None]) -> bool:
    results = dict(zip(node.outputs, [found] if isinstance(found, ir.Value) else found, strict=False))
    used = [value for value in node.outputs if value.uses() or value.is_graph_output()]
    if not used or any(results.get(value) is None for value in used):
        return False
    own = {value for made in op.tape.nodes for value in made.outputs}
    new = [value if (value := results[old]) in own else op.Identity(value) for old in used]
    graph = node.graph
    assert isinstance(graph, ir.Graph)
    nodes = edit.nodes_of(op.tape, graph, str(node.name))
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, used, new)
    return True
