"""TensorRT takes uint8 only as an input or an output, which it can only cast."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Rewrite

_UINT8, _INT32, _FLOAT = ir.DataType.UINT8, ir.DataType.INT32, ir.DataType.FLOAT
_KEEPS_THE_TYPE = re.compile("Quantize|Integer|QLinear|Bit|Sequence|Optional|^(If|Loop|Scan|CastLike)$")
_CAN_WRAP = frozenset(
    ("Add", "Sub", "Mul", "Cast", "ReduceSum", "ReduceProd", "CumSum", "ScatterElements", "ScatterND")
)
_ONLY_FOR_FLOATS = frozenset(("MaxPool", "Resize"))


class Uint8AsInt32(Rewrite):
    """Compute in int32, modulo 256."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        graph = model.graph
        if not any(map(_may_bring_uint8, graph)):
            return
        edit.infer_types(model)
        nodes = [node for node in graph.all_nodes() if _computes_in_uint8(node)]
        if not nodes or any(n.graph is not graph or n.domain or _KEEPS_THE_TYPE.search(n.op_type) for n in nodes):
            return
        wide: dict[ir.Value, ir.Value] = {}
        for node in [
            node for node in graph if node in nodes or any(v and _is_uint8(v) and v.producer() for v in node.inputs)
        ]:
            op = Ops()
            inputs = [(wide.get(v) or _widened(op, v)) if v is not None and _is_uint8(v) else v for v in node.inputs]
            results = _in_int32(op, node, inputs)
            for index, old in enumerate(node.outputs):
                if _is_uint8(old):
                    whole, results[index] = results[index], op.Cast(op.Cast(results[index], to=_FLOAT), to=_UINT8)
                    wide[results[index]] = whole
            op.replace(node, results)
            yield node.name
        passes.RemoveUnusedNodesPass()(model)


def _is_uint8(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == _UINT8


def _may_bring_uint8(node: ir.Node) -> bool:
    return any(map(_is_uint8, (*node.inputs, *node.outputs))) or _casts_to(node) == _UINT8


def _casts_to(node: ir.Node) -> int | None:
    return node.attributes.get_int("to") if node.op_type == "Cast" else None


def _computes_in_uint8(node: ir.Node) -> bool:
    """A cast between a float and an input or an output is no computing."""
    if node.op_type in ("Shape", "Size", "Constant") or not _may_bring_uint8(node):
        return False
    if node.op_type != "Cast":
        return True
    (source,), (result,) = node.inputs, node.outputs
    assert source
    if _is_uint8(source):
        return not (source.is_graph_input() and _casts_to(node) in (_FLOAT, ir.DataType.FLOAT16))
    return bool(result.uses()) or source.dtype not in (_FLOAT, ir.DataType.FLOAT16)


def _widened(op: Ops, value: ir.Value) -> ir.Value:
    if (array := edit.constant(value)) is not None:
        return op.constant(array.astype("int32"))
    return op.Cast(op.Cast(value, to=_FLOAT), to=_INT32)


def _in_int32(op: Ops, node: ir.Node, inputs: list[ir.Value | None]) -> list[ir.Value]:
    own = {name: attribute.value for name, attribute in node.attributes.items()}
    if _casts_to(node) == _UINT8:
        own["to"] = _INT32
    if node.op_type == "ConstantOfShape":
        own["value"] = ir.tensor(own["value"].numpy().astype("int32"))
    if node.op_type in _ONLY_FOR_FLOATS:
        inputs[0] = op.Cast(inputs[0], to=_FLOAT)
    results = op.several(node.op_type, len(node.outputs), *inputs, **own)
    if node.op_type in _ONLY_FOR_FLOATS:
        results[0] = op.Cast(op.Clip(op.Round(results[0]), 0.0, 255.0), to=_INT32)
    if node.op_type in _CAN_WRAP and _is_uint8(node.outputs[0]):
        results[0] = op.Mod(results[0], np.int32(256))
    return results
