"""Show a tool a large model's weights as inputs, so that it never copies them, and put them back afterwards."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from pipeline.graph import files, upcast

Held = dict[str, ir.TensorProtocol]
_BULKY_BYTES = 1 << 16


def hold_back(model: ir.Model) -> Held:
    """Turn the bulky weights of a large model into inputs. A smaller model is left as it is."""
    held = {}
    for name, value in list(model.graph.initializers.items()) if files.is_large(model) else ():
        tensor = value.const_value
        if tensor is not None and tensor.nbytes > _BULKY_BYTES:
            held[name] = tensor
            del model.graph.initializers[name]
            value.const_value, value.dtype, value.shape = None, tensor.dtype, ir.Shape(tensor.shape.numpy())
            model.graph.inputs.append(value)
    return held


def put_back(model: ir.Model, held: Held) -> None:
    """Make them weights again. One that the tool has halved, or casts to fp16 or bf16, is stored so."""
    graph = model.graph
    for value in [value for value in graph.inputs if value.name in held]:
        graph.inputs.remove(value)
        casts = [n for n in value.consumers() if n.op_type == "Cast" and n.attributes.get_int("to") in upcast.HALVES]
        types = {ir.DataType(node.attributes["to"].as_int()) for node in casts}
        only_cast = len(casts) == len(value.consumers()) and len(types) == 1
        if only_cast and not any(node.outputs[0].is_graph_output() for node in casts):
            value.type = ir.TensorType(types.pop())
            for node in casts:
                ir.convenience.replace_all_uses_with(node.outputs[0], value)
            graph.remove(casts, safe=True)
        tensor = held[str(value.name)]
        value.const_value = tensor if value.dtype in (tensor.dtype, None) else _halved(tensor, value.dtype)
        graph.register_initializer(value)


def _halved(tensor: ir.TensorProtocol, dtype: Any) -> ir.TensorProtocol:
    def convert() -> ir.TensorProtocol:
        return ir.Tensor(tensor.numpy().astype(dtype.numpy()), dtype)

    return ir.LazyTensor(convert, dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name)
