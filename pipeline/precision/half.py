"""Convert a float32 graph to fp16 or bf16, with a Cast wherever the two precisions meet."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.graph import edit
from pipeline.graph.rewrites.base import Rewrite
from pipeline.precision import half_operators

_FLOAT = ir.DataType.FLOAT
_TAKE_ANY_TYPE = ("Cast", "Shape", "Size")
_MOST_AXES = 8  # so a constant with more values is a weight, and no part of a shape


class ConvertToHalf(Rewrite):
    """Convert every node that can be, but for those in `keep`. The graph's types must have been inferred.

    A node that stays in float32 keeps its own weights, and no rounding comes between two such nodes. Loops and
    branches stay in float32. Afterwards `unable` says why each other node could not be converted.
    """

    def __init__(self, precision: str, keep: Collection[str] = (), half_io: bool = False) -> None:
        self._precision, self._half = precision, half_operators.HALF_TYPES[precision]
        self._keep, self._half_io = keep, half_io
        self._twins: dict[ir.Value, ir.Value] = {}  # a tensor in the other precision
        self.unable: dict[str, str] = {}

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        graph, opset = model.graph, model.opset_imports.get("", 1)
        # Planned first, as converting changes the types that say which tensors were float32.
        on_shapes = _shape_arithmetic(graph)
        plans = {node: None if node in on_shapes else self._plan(node, opset) for node in graph}
        floats = {value for value in edit.values(model) if value.dtype == _FLOAT and value.graph is graph}
        for source in floats.intersection(graph.inputs) if self._half_io else ():
            source.type = ir.TensorType(self._half)
        for node, plan in plans.items():
            for reader in () if node.op_type in _TAKE_ANY_TYPE else _with_subgraphs(node):
                for position, value in enumerate(reader.inputs):
                    if value is not None and value in floats:
                        dtype = self._half if plan and position in plan.inputs else _FLOAT
                        reader.replace_input_with(position, self._as(value, dtype, graph))
            if plan:
                for position in plan.outputs:
                    node.outputs[position].type = ir.TensorType(self._half)
                yield node.name
        for value in list(graph.outputs):
            if value in floats and value.dtype != (dtype := self._half if self._half_io else _FLOAT):
                edit.cast_output(graph, value, dtype)
        passes.RemoveUnusedNodesPass()(model)

    def _plan(self, node: ir.Node, opset: int) -> half_operators.HalfSignature | None:
        reads = (value for reader in _with_subgraphs(node) for value in reader.inputs if value is not None)
        if node.op_type in _TAKE_ANY_TYPE or not any(value.dtype == _FLOAT for value in reads):
            return None
        found = half_operators.signature(node, opset, self._precision)
        if isinstance(found, str):
            self.unable[str(node.name)] = found
            return None
        return None if node.name in self._keep else found

    def _as(self, value: ir.Value, dtype: ir.DataType, graph: ir.Graph) -> ir.Value:
        """Return a tensor in one of the two precisions, adding at most one Cast or weight for it."""
        if value.dtype == dtype:
            return value
        if value not in self._twins:
            name = f"{value.name}/{'fp32' if dtype == _FLOAT else self._precision}"
            if (tensor := ir.convenience.get_const_tensor(value)) is not None:
                rounded = ir.LazyTensor(
                    functools.partial(_rounded, tensor, dtype), dtype, ir.Shape(tensor.shape.numpy()), name=name
                )
                twin = edit.add_weight(graph, rounded)
            else:
                producer = value.producer()
                source = producer.inputs[0] if producer and producer.op_type == "Cast" else None
                cast = edit.cast(source or value, dtype, name)  # one Cast, and not two in a row
                edit.place_after(graph, value, [cast])
                twin, twin.shape = cast.outputs[0], value.shape
            self._twins[value] = twin
        return self._twins[value]


def _with_subgraphs(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


def _shape_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes that compute on sizes alone. fp16 cannot count past 2048, nor bf16 past 256."""
    found: set[ir.Node] = set()
    for node in graph:
        inputs = [value for value in node.inputs if value is not None]
        others = [ir.convenience.get_const_tensor(value) for value in inputs if value.producer() not in found]
        on_sizes = len(others) < len(inputs) and all(t is not None and t.size <= _MOST_AXES for t in others)
        if node.op_type in ("Shape", "Size") or on_sizes:
            found.add(node)
    return found


def _rounded(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    """Round a weight. In fp16 a finite value stays finite, and a scalar, such as an epsilon, does not become zero."""
    array = tensor.numpy()
    with np.errstate(over="ignore"):
        result = array.astype(dtype.numpy())
    if dtype == ir.DataType.FLOAT16:
        limits = np.finfo(np.float16)
        if array.size and not -limits.max <= array.min() <= array.max() <= limits.max:
            result = np.where(np.isfinite(array), array.clip(-limits.max, limits.max), array).astype(np.float16)
        if array.size == 1 and array.any() and not result.any():
            result = np.array(np.sign(array) * limits.smallest_subnormal, np.float16)
    return ir.Tensor(result, dtype)
