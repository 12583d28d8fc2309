"""Make single nodes of an fp16 or bf16 graph compute in float32, or all of them."""

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.graph import edit
from pipeline.graph.rewrites.base import Rewrite

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_LEFT_ALONE = frozenset(("Cast", "CastLike", "If", "Loop", "Scan", "Shape", "Size"))


def is_half(node: ir.Node) -> bool:
    """Whether a node works on half-precision values, and could do so in float32."""
    return (
        node.op_type not in _LEFT_ALONE
        and "Sequence" not in node.op_type
        and any(value is not None and value.dtype in HALVES for value in node.inputs)
    )


def upcast(node: ir.Node, prefix: str) -> list[ir.Node]:
    """Cast a node's inputs up and its outputs down, and return the casts."""
    graph, casts = node.graph, []
    assert isinstance(graph, ir.Graph)
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype in HALVES:
            casts.append(up := edit.cast(value, ir.DataType.FLOAT, f"{prefix}_in_{index}"))
            graph.insert_before(node, up)
            node.replace_input_with(index, up.outputs[0])
    for index, value in enumerate(node.outputs):
        if value.name and value.dtype in HALVES:  # one with no name is left out
            rounded = ir.Value(name=value.name, type=ir.TensorType(value.dtype), shape=value.shape)
            value.replace_all_uses_with(rounded, replace_graph_outputs=True)
            name = value.name = f"{prefix}_out_{index}"
            casts.append(down := ir.node("Cast", [value], {"to": int(value.dtype)}, outputs=[rounded], name=name))
            graph.insert_after(node, down)
            value.type = ir.TensorType(ir.DataType.FLOAT)
    return casts


class UpcastGraph(Rewrite):
    """Turn an fp16 graph into float32, as a weakly typed builder wants it. Its inputs and outputs keep their types.

    Afterwards, `kept` names the outputs of the nodes that were in float32 already. Types must have been inferred.
    """

    kept: frozenset[str] = frozenset()

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        graph, half, full = model.graph, ir.DataType.FLOAT16, ir.DataType.FLOAT
        if not (halves := [value for value in edit.values(model) if value.dtype == half]):
            return
        half_outputs = [value for value in graph.outputs if value.dtype == half and value.producer()]
        in_fp32 = list(filter(_computes_in_fp32, graph.all_nodes()))
        for node in graph.all_nodes():
            if _changes_precision(node):
                node.op_type = "Identity"
                node.attributes.clear()
            for name, attribute in list(node.attributes.items()):
                if name in ("to", "dtype", "output_dtype") and attribute.value == half:
                    node.attributes[name] = ir.AttrInt64(name, full)
                elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == half:
                    node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
        for value in halves:
            yield value.name
            if value.const_value is None and value.graph is graph and value.is_graph_input():
                cast = edit.cast(value, full, f"{value.name}/upcast")
                for use in tuple(value.uses()):
                    if use.node is not cast:
                        use.node.replace_input_with(use.idx, cast.outputs[0])
                edit.place_after(graph, value, [cast])
                continue
            if (tensor := value.const_value) is not None:
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.LazyTensor(functools.partial(_widened, tensor), full, shape, name=value.name)
            value.type = ir.TensorType(full)
        for value in half_outputs:
            edit.cast_output(graph, value, half)
        passes.IdentityEliminationPass()(model)
        self.kept = frozenset(str(value.name) for node in in_fp32 if node.graph for value in node.outputs)


def _changes_precision(node: ir.Node) -> bool:
    floats = (ir.DataType.FLOAT16, ir.DataType.FLOAT)
    source = node.inputs[0] if node.op_type == "Cast" else None
    return source is not None and source.dtype in floats and node.attributes.get_int("to") in floats


def _computes_in_fp32(node: ir.Node) -> bool:
    """A comparison or a cast to an integer does so too, if its input is float32."""
    touched = (*node.outputs, *(node.inputs if node.op_type not in ("Shape", "Size") else ()))
    types = {value.dtype for value in touched if value is not None}
    return ir.DataType.FLOAT in types and ir.DataType.FLOAT16 not in types and not _changes_precision(node)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
