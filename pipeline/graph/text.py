"""A model as text, for people to read."""

import onnx
import onnx_ir as ir
from google.protobuf import text_format

_SHOWN_VALUES = 16


def readable(model: ir.Model) -> str:
    """Return ONNX's protobuf text form. Larger weights keep their name, type and shape, and lose their values."""
    proto = ir.to_proto(model)
    _drop_values(proto.graph)
    return str(text_format.MessageToString(proto, as_utf8=True))


def _drop_values(graph: onnx.GraphProto) -> None:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(a.t for a in attributes if a.HasField("t"))):
        if ir.serde.deserialize_tensor(tensor).size > _SHOWN_VALUES:
            for field in ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"):
                tensor.ClearField(field)
    for attribute in attributes:
        if attribute.HasField("g"):
            _drop_values(attribute.g)
