"""Show a tool a model's large weights as inputs, so that it never copies them, and put them back afterwards."""

from __future__ import annotations

import onnx_ir as ir

Held = dict[str, ir.TensorProtocol]
_LARGE_BYTES = 1 << 16


def hold_back(model: ir.Model) -> Held:
    """Turn the large initializers into inputs."""
    held = {}
    for name, value in list(model.graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and tensor.nbytes > _LARGE_BYTES:
            held[name] = tensor
            del model.graph.initializers[name]
            value.const_value, value.dtype, value.shape = None, tensor.dtype, ir.Shape(tensor.shape.numpy())
            model.graph.inputs.append(value)
    return held


def put_back(model: ir.Model, held: Held) -> None:
    """Make them initializers again."""
    graph = model.graph
    restored, inputs = ([value for value in graph.inputs if (value.name in held) == wanted] for wanted in (True, False))
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    for value in restored:
        value.const_value = held[str(value.name)]
        graph.register_initializer(value)
