"""Cheaper forms of activations. They are close, not equal, so only `tune` uses them, and only if the engine passes."""

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit

# erf(u) ≈ tanh(u * (A + B * u²)), the usual tanh form of GELU. It is off by less than 4e-4, fp16's spacing near 1.
_A, _B = 1.1283792, 0.1009109


def erf_as_tanh(model: ir.Model) -> bool:
    """Replace each fp16 Erf. Return whether there was one."""
    edit.infer_types(model)
    nodes = [node for node in model.graph if node.op_type == "Erf" and node.outputs[0].dtype == ir.DataType.FLOAT16]
    for node in nodes:
        (source,) = node.inputs
        assert source is not None
        chain = edit.Chain(model.graph, source, str(node.name))
        chain.add("Mul", source)
        chain.add("Mul", np.array(_B, np.float16))
        chain.add("Add", np.array(_A, np.float16))
        chain.add("Mul", source)
        model.graph.insert_before(node, chain.nodes)
        node.replace_input_with(0, chain.value)
        node.op_type = "Tanh"
    return bool(nodes)
