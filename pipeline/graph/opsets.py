"""Move a graph to another opset."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from pipeline.graph import edit, large_initializers
from pipeline.graph.rewrites import preparing


def raised(model: ir.Model, opset: int) -> ir.Model:
    """Return a copy at a later opset, or the model itself where ONNX cannot convert one of its operators."""
    weights = large_initializers.hold_back(copy := model.clone())
    try:
        result = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(copy), opset))
    except (RuntimeError, onnx.version_converter.ConvertError):
        return model
    large_initializers.put_back(result, weights)
    shapes = {value.name: value.shape for value in model.graph.inputs}
    if any((old := shapes.get(v.name)) and v.shape and len(old) != len(v.shape) for v in result.graph.inputs):
        return model  # as it drops the batch axis of an opset 8 Scan
    edit.name_nodes(result)
    preparing.RespellDefaults().apply(result)  # the converter can write them again
    edit.infer_types(result)
    return result
