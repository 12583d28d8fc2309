"""Convert a graph to fp16 or bf16 with ModelOpt's AutoCast."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from pipeline.errors import BadSetting
from pipeline.graph import attention, edit, files, large_initializers, upcast
from pipeline.precision import activation_ranges, control_flow, modelopt
from pipeline.runtime.manifest import Arrays
from pipeline.user import code

# Real inputs may be larger than the samples, so a tensor must stay a factor of 4 below fp16's largest value.
LARGEST = 65504 / 4
_QUANTIZED_OPSET = 19  # the first in which Q/DQ nodes take fp16


@dataclass(frozen=True)
class Converted:
    model: ir.Model
    low_nodes: int
    kept: dict[str, str]  # why each node that computes in float32 does so


def to_half(source: ir.Model, half: str, feeds: Iterable[Arrays], protect: bool, keep_io: bool) -> Converted:
    """Convert the graph. With `protect`, nodes that would overflow stay in float32; without it, none does."""
    attention.ClampMaskConstants().apply(source)
    overflows = protect and half == "fp16"  # bf16 has float32's range
    peaks = activation_ranges.measure(source.clone(), feeds) if overflows else {}
    held = large_initializers.hold_back(source)
    peaks |= {name: activation_ranges.of_weight(tensor) for name, tensor in held.items() if overflows}
    cuts = control_flow.cut_out(source)
    if cuts and not keep_io:
        raise BadSetting(("io",), "the model has loops or branches, which stay in fp32. Remove this.")
    reasons = {str(cut.node.name): "it is a loop or a branch" for cut in cuts}
    for node in source.graph:
        peak = max((peaks.get(str(v.name), 0.0) for v in (*node.inputs, *node.outputs) if v is not None), default=0.0)
        if peak > LARGEST:
            reasons[str(node.name)] = f"its values reach {peak:.3g}"
    quantized = any(node.op_type == "DequantizeLinear" for node in source.graph)
    model = _autocast(
        source,
        half,
        set(reasons),
        keep_io_types=keep_io,
        nodes_to_include=None if protect else [".*"],
        opset=max(source.opset_imports[""], _QUANTIZED_OPSET) if quantized and half == "fp16" else None,
        use_standalone_type_inference=bool(cuts),
    )
    control_flow.splice_in(model, cuts)
    edit.infer_types(model)
    large_initializers.put_back(model, held)
    halves, singles = by_precision(model)
    kept = {name: reasons.get(name, "AutoCast's rule for its operator or its weights") for name in singles}
    return Converted(model, len(halves), kept)


def by_precision(model: ir.Model) -> tuple[list[str], list[str]]:
    """Return the nodes that compute in half precision, and those in float32."""
    halves, singles = [], []
    for node in model.graph:
        dtypes = {value.dtype for value in (*node.inputs[:1], *node.outputs) if value is not None}
        if node.op_type in ("Cast", "Constant", "Identity", "Shape"):
            continue
        if dtypes.intersection(upcast.HALVES):
            halves.append(str(node.name))
        elif ir.DataType.FLOAT in dtypes:
            singles.append(str(node.name))
    return halves, singles


def _autocast(source: ir.Model, half: str, keep: set[str], **options: Any) -> ir.Model:
    with tempfile.TemporaryDirectory() as folder, modelopt.quietly("autocast", half) as library:

        class Keep(library.nodeclassifier.NodeRuleBase):  # type: ignore[misc,name-defined]
            def _check_inner(self, node: Any) -> bool:
                return node.name in keep

        files.save(source, path := Path(folder, files.MODEL))
        with code.blaming("ModelOpt's AutoCast", "Use `precision: fp32` for this model."):
            # AutoCast's own measuring, which `data_max` turns on, holds every tensor of every sample in memory.
            converted = library.convert_to_mixed_precision(
                str(path), half, custom_rule=Keep(), data_max=math.inf, **options
            )
    return ir.serde.deserialize_model(converted)
