"""Which tensors of a node can be in fp16 or bf16, by ONNX's type constraints and by TensorRT's."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import onnx
import onnx_ir as ir

HALF_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_ONNX_NAMES = {"fp16": "tensor(float16)", "bf16": "tensor(bfloat16)"}
# ONNX allows these in half precision. TensorRT's parser refuses them, or mixes in float32 constants of its own.
# The lists hold for every backend, so that one converted graph suits them all.
_NEVER_HALF = frozenset(
    ("Celu", "DFT", "GRU", "MeanVarianceNormalization", "RNN", "Range", "STFT", "TensorScatter", "Upsample")
)
_FP32_IN_TENSORRT = {
    "fp16": _NEVER_HALF,
    "bf16": _NEVER_HALF | {"ConvTranspose", "GlobalLpPool", "HardSwish", "LpNormalization", "LpPool", "Mish"},
}
_FP32_INPUTS = {"Resize": (1, 2)}  # the region and the scales
_CONTROL_FLOW = ("If", "Loop", "Scan")


@dataclass(frozen=True)
class HalfSignature:
    """The positions of a node's float32 inputs and outputs that change type together."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@functools.cache
def _schema(op_type: str, opset: int, precision: str) -> tuple[list[str], list[str], set[str]] | None:
    """Return the type variable of each input and each output, and the variables that can be this precision."""
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None
    able = {c.type_param_str for c in schema.type_constraints if _ONNX_NAMES[precision] in c.allowed_type_strs}
    return [p.type_str for p in schema.inputs], [p.type_str for p in schema.outputs], able


def _floats(values: tuple[ir.Value | None, ...], variables: list[str]) -> dict[int, str]:
    """Map the position of each float32 value to its type variable. The last variable may stand for many."""
    found = (position for position, v in enumerate(values) if v is not None and v.dtype == ir.DataType.FLOAT)
    return {position: variables[min(position, len(variables) - 1)] for position in found}


def signature(node: ir.Node, opset: int, precision: str) -> HalfSignature | str:
    """Return how a node with float32 inputs runs in half precision, or the reason that it cannot."""
    if node.op_type in _CONTROL_FLOW:
        return "it is a loop or a branch"
    if not all(isinstance(v.type, ir.TensorType) for v in (*node.inputs, *node.outputs) if v is not None and v.name):
        return "it works on sequences, or on tensors of unknown type"
    if not (schema := None if node.domain else _schema(node.op_type, opset, precision)):
        # A plugin is taken to have both forms. `keep_fp32` names one that does not.
        return HalfSignature(tuple(_floats(tuple(node.inputs), ["T"])), tuple(_floats(tuple(node.outputs), ["T"])))
    if node.op_type in _FP32_IN_TENSORRT[precision]:
        return f"TensorRT has no {precision} form of {node.op_type}"
    if node.op_type == "LSTM" and any(value is not None for value in node.inputs[4:5]):
        return f"TensorRT has no {precision} form of an LSTM with sequence lengths"
    inputs, outputs = _floats(tuple(node.inputs), schema[0]), _floats(tuple(node.outputs), schema[1])
    fixed = _FP32_INPUTS.get(node.op_type, ())
    changed = {position: name for position, name in inputs.items() if name in schema[2] and position not in fixed}
    if node.op_type == "DequantizeLinear" and changed and not node.attributes.get_int("output_dtype", 0):
        return HalfSignature(tuple(changed), (0,))  # its result has the type of its scale
    following = tuple(position for position, name in outputs.items() if name in changed.values())
    if min(inputs) not in changed or (0 in outputs and 0 not in following):
        return f"ONNX has no {precision} form of {node.op_type} at opset {opset}"
    return HalfSignature(tuple(changed), following)
