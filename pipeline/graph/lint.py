"""Find the nodes that make a graph wrong on any backend, and know the way out for those that TensorRT refuses."""

import re
from collections.abc import Iterable

import onnx_ir as ir

from pipeline.errors import PipelineError
from pipeline.graph import edit

DATA_DEPENDENT = ("NonZero", "NonMaxSuppression")
RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_ON_THE_HOST = "End the model before it and compute the rest on the host, or rewrite it with other operators."
_NEEDS_TENSORRT = (
    "The size of its output depends on the data, which `backend: tensorrt` can build and RTX cannot. "
    "Use that backend, or return the mask or the raw scores and finish on the host."
)
_NEEDS_QDQ = (
    "TensorRT takes only symmetric QuantizeLinear/DequantizeLinear nodes. Start from the float model, and set "
    "`precision: int8`."
)
_WAYS_OUT = {
    **dict.fromkeys(DATA_DEPENDENT, _NEEDS_TENSORRT),
    "NonMaxSuppression": f"{_NEEDS_TENSORRT} For a YOLO, export it without NMS, and add `postprocess.nms`.",
    **dict.fromkeys(
        ["QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "DynamicQuantizeLinear"], _NEEDS_QDQ
    ),
    "TopK": (
        "TensorRT sorts at most 3,840 values. Take fewer with topk, lower that axis's `max`, or return the scores and "
        "sort them on the host."
    ),
    "RoiAlign": "It is rewritten in the mode avg with a `sampling_ratio` above 0, if the engine is not for refitting.",
    "DFT": "Give the transformed axis one size, of at most 8,192, and it is rewritten as a matmul.",
    **dict.fromkeys(
        ["SequenceAt", "SequenceEmpty", "SequenceInsert", "ConcatFromSequence", "SplitToSequence"],
        "A list is rewritten only if its length is fixed. Give its loop a fixed count, or work on one tensor.",
    ),
    "Det": "Write the determinant out with Mul and Sub for a small matrix, or compute it on the host.",
    "Unique": "Return the tensor before it, and call np.unique on the host.",
    "Compress": "Use Where, which keeps the size, or select on the host.",
}


def way_out(node: ir.Node) -> str:
    if node.domain not in ("", "ai.onnx"):
        return (
            f"It is from '{node.domain}', not standard ONNX. Export the model without that tool's fused or "
            "custom operators, or name its plugin under `plugins`, with `backend: tensorrt`."
        )
    return _WAYS_OUT.get(node.op_type, _ON_THE_HOST)


def describe_faults(faults: Iterable[tuple[ir.Node, str]]) -> list[str]:
    """Return one line for each operator and reason, with the way out."""
    groups: dict[tuple[str, str, str], list[ir.Node]] = {}
    for node, reason in faults:
        groups.setdefault((node.op_type, reason, way_out(node)), []).append(node)
    return [f"{edit.labels(nodes)}: {reason}. {advice}" for (_, reason, advice), nodes in groups.items()]


def explain_build_failure(log: str) -> str:
    """Add the way out, where TensorRT's message names a node that is beyond one of its limits."""
    if re.search(r"No supported formats for \S*NonMaxSuppression", log):
        return (
            "it cannot keep NonMaxSuppression in fp32 beside fp16 layers, and in fp16 it would choose other boxes. Use "
            "fp32, or end the model before its NMS. For a YOLO, export it without NMS, and add `postprocess.nms`."
        )
    found = re.search(r"ITopKLayer (.+?): .*K exceeds", log)
    return f"TopK node '{found[1]}' takes too many values. {_WAYS_OUT['TopK']}" if found else log


def choices_inside(model: ir.Model) -> list[ir.Node]:
    """Return the TopK nodes whose indices lead to a matmul or a convolution, as a router's do."""
    found = []
    for node in (node for node in model.graph if node.op_type == "TopK"):
        later = set(node.outputs[1:])
        for reader in model.graph:
            if not later.isdisjoint(reader.inputs):
                later.update(reader.outputs)
                if reader.op_type in edit.MATMULS_AND_CONVS:
                    found.append(node)
                    break
    return found


def refuse_random_numbers(model: ir.Model) -> None:
    """Call this where a graph differs from its source, or is not checked. Noise that has no effect does no harm."""
    if nodes := [node for node in model.graph.all_nodes() if node.op_type in RANDOM and not node.domain]:
        raise PipelineError(
            f"The model draws random numbers, so no engine can match it: {edit.labels(nodes)}.\n"
            "Make the noise an input of the model, and put samples of it in `data`. In an ONNX file, replace the "
            "node's output with a graph input of the same name."
        )


def refuse_training_mode(model: ir.Model) -> None:
    nodes = [node for node in model.graph.all_nodes() if _in_training_mode(node)]
    if nodes:
        raise PipelineError(
            "The model was exported in training mode, where a sample's result is random or depends on its batch:\n"
            + "".join(f"  {edit.label(node)}\n" for node in nodes)
            + "Call model.eval() (in Keras, pass training=False) and export it again."
        )


def _in_training_mode(node: ir.Node) -> bool:
    if node.op_type == "BatchNormalization":
        return bool(node.attributes.get_int("training_mode", 0)) or any(value.name for value in node.outputs[1:])
    return node.op_type == "Dropout" and len(node.inputs) > 2 and bool(edit.constant(node.inputs[2]))


def batch_fixing_reshapes(model: ir.Model, batch: str) -> list[str]:
    """Describe each Reshape that gives a tensor with the batch axis a constant shape that has no room for it."""
    edit.infer_types(model)
    found = []
    for node in model.graph:
        if node.op_type != "Reshape" or node.inputs[0] is None:
            continue
        shape, target = node.inputs[0].shape, edit.constant(node.inputs[1])
        if shape and target is not None and len(target) and str(shape[0]) == batch and target[0] > 0:
            found.append(f"{edit.label(node)} reshapes {shape} to the constant {target.tolist()}")
    return found
