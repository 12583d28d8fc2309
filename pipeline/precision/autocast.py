"""Convert a graph to fp16 with ModelOpt's AutoCast."""

from __future__ import annotations

import logging
import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from pipeline.errors import BadSetting, PipelineError, summary
from pipeline.graph import attention, bulk, edit, files
from pipeline.precision import control_flow, magnitudes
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


def to_fp16(source: ir.Model, feeds: Iterable[Arrays], protect: bool, keep_io: bool) -> Converted:
    """Convert the graph. With `protect`, nodes that would overflow stay in float32; without it, none does."""
    attention.soften_masks(source)
    with tempfile.TemporaryDirectory() as folder:
        peaks = magnitudes.measure(source.clone(), feeds) if protect else {}
        held = bulk.hold_back(source)
        peaks |= {name: magnitudes.of_weight(tensor) for name, tensor in held.items() if protect}
        cuts = control_flow.cut_out(source)
        if cuts and not keep_io:
            raise BadSetting(("io",), "the model has loops or branches, which stay in fp32. Remove this.")
        files.save(source, path := Path(folder, files.MODEL))
        return _convert(path, peaks, cuts, held, protect, keep_io)


def _convert(
    path: Path, peaks: dict[str, float], cuts: list[control_flow.Cut], held: bulk.Held, protect: bool, keep_io: bool
) -> Converted:
    source = files.load(path)
    reasons = {str(cut.node.name): "it is a loop or a branch" for cut in cuts}
    for node in source.graph:
        peak = max((peaks.get(str(v.name), 0.0) for v in (*node.inputs, *node.outputs) if v is not None), default=0.0)
        if peak > LARGEST:
            reasons[str(node.name)] = f"its values reach {peak:.3g}"
    quantized = any(node.op_type == "DequantizeLinear" for node in source.graph)
    opset = max(source.opset_imports[""], _QUANTIZED_OPSET) if quantized else None
    with code.blaming("ModelOpt's AutoCast", "Use `precision: fp32` for this model."):
        model = ir.from_proto(_autocast(path, set(reasons), protect, keep_io, opset, bool(cuts)))
    control_flow.splice_in(model, cuts)
    edit.infer_types(model)
    bulk.put_back(model, held)
    low, kept = 0, {}
    for node in model.graph:
        dtypes = {value.dtype for value in (*node.inputs[:1], *node.outputs) if value is not None}
        if node.op_type in ("Cast", "Constant", "Identity", "Shape"):
            continue
        if ir.DataType.FLOAT16 in dtypes:
            low += 1
        elif ir.DataType.FLOAT in dtypes:
            kept[str(node.name)] = reasons.get(str(node.name), "AutoCast's rule for its operator or its weights")
    return Converted(model, low, kept)


def _autocast(path: Path, keep: set[str], protect: bool, keep_io: bool, opset: int | None, types_only: bool) -> Any:
    try:
        from modelopt.onnx.autocast import convert_to_mixed_precision
        from modelopt.onnx.autocast.logging_config import configure_logging
        from modelopt.onnx.autocast.nodeclassifier import NodeRuleBase
    except ImportError as error:
        raise PipelineError(
            f"fp16 needs ModelOpt, which cannot be imported ({summary(error)}). "
            "Install trt-pipeline again with its dependencies, on Python 3.11 or later."
        ) from None
    configure_logging(logging.ERROR)
    logging.getLogger("modelopt.onnx").setLevel(logging.ERROR)
    logging.getLogger().setLevel(logging.ERROR)  # it lists integer operators that have no fp16 form there

    class Keep(NodeRuleBase):  # type: ignore[misc]
        def _check_inner(self, node: Any) -> bool:
            return node.name in keep

    return convert_to_mixed_precision(
        str(path),
        "fp16",
        keep_io_types=keep_io,
        custom_rule=Keep(),
        nodes_to_include=None if protect else [".*"],
        data_max=math.inf,  # AutoCast's own measuring holds every tensor of every sample in memory
        opset=opset,
        use_standalone_type_inference=types_only,
    )
