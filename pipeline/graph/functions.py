"""Write an operator out as the function by which ONNX defines it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.graph import edit

_DOMAIN = "trt_pipeline.expanded"
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


def has_body(node: ir.Node) -> bool:
    if node.domain or not onnx.defs.has(node.op_type):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type)
    return bool(schema.has_function or schema.has_context_dependent_function)


def _body(node: ir.Node, opset: int) -> bytes | None:
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.default_value.name:
            node.attributes[name] = ir.serde.deserialize_attribute(attribute.default_value)
    if versions := [v for v in schema.function_opset_versions if v <= opset]:
        return bytes(schema.get_function_with_opset_version(max(versions)))
    versions = [v for v in schema.context_dependent_function_opset_versions if v <= opset]
    if not versions or any(value is not None and value.type is None for value in node.inputs):
        return None
    types = [onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type for value in node.inputs]
    body = schema.get_context_dependent_function_with_opset_version(
        max(versions), ir.serde.serialize_node(node).SerializeToString(), [t.SerializeToString() for t in types]
    )
    return bytes(body)


def expand(model: ir.Model, nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Replace nodes with their function bodies, and return those that were. Types must have been inferred."""
    opset, expanded = model.opset_imports.get("", 1), []
    for number, node in enumerate(nodes):
        if serialized := _body(node, opset):
            body = onnx.FunctionProto.FromString(serialized)
            body.domain, body.name = _DOMAIN, f"{node.op_type}_{number}"
            del body.output[len(node.outputs) :]
            made = {name for inner in body.node for name in inner.output}
            left_out = [name for name in body.output if name not in made]  # before one that is wanted
            body.node.extend(onnx.helper.make_node("Constant", [], [name], value_int=0) for name in left_out)
            for position, value in enumerate(node.outputs):
                value.name = value.name or f"{node.name}/unused_{position}"
            function = ir.serde.deserialize_function(body)
            function.opset_imports[""] = opset
            model.functions[function.identifier()] = function
            node.domain, node.op_type = body.domain, body.name
            expanded.append(node)
    if expanded:
        from onnxscript import optimizer  # slow to import

        model.opset_imports[_DOMAIN] = 1
        passes.InlinePass()(model)
        model.opset_imports.pop(_DOMAIN, None)
        edit.infer_types(model)
        # The bodies compute axes and scalars, which TensorRT wants as constants.
        optimizer.fold_constants(
            model, onnx_shape_inference=True, should_fold=lambda node: False if node.op_type in _QUANTIZERS else None
        )
        passes.RemoveUnusedNodesPass()(model)
        edit.name_nodes(model)
        passes.NameFixPass()(model)
        edit.infer_types(model)
    return expanded
