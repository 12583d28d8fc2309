"""Make single nodes of an fp16 or bf16 graph compute in float32."""

import onnx_ir as ir

from pipeline.graph import edit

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
