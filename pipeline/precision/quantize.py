"""Add int8 or fp8 Q/DQ nodes to a float32 graph with ModelOpt, calibrated on samples."""

from __future__ import annotations

import io
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.config.precision import Pins
from pipeline.errors import BadSetting, PipelineError, import_without, install_extra, summary
from pipeline.graph import edit, files
from pipeline.precision import keep_fp32
from pipeline.runtime.manifest import Arrays
from pipeline.user import code

_TYPES = {ir.DataType.INT8: "int8", ir.DataType.UINT8: "int8", ir.DataType.FLOAT8E4M3FN: "fp8"}
# The scales become fp16 with the rest. A smaller one would be zero there, or have no reciprocal, and give NaN.
LEAST_SCALE = float(np.finfo(np.float16).smallest_normal)


class _Reader:
    """The form in which ModelOpt takes samples one batch at a time."""

    def __init__(self, feeds: Callable[[], Iterator[Arrays]]) -> None:
        self._feeds = feeds
        self.rewind()

    def rewind(self) -> None:
        self._left = self._feeds()

    def get_first(self) -> Arrays:
        """ModelOpt reads shapes from this batch, and leaves out matmuls with one row. So it is the largest."""
        return max(self._feeds(), key=lambda feed: sum(array.size for array in feed.values()))

    def get_next(self) -> Arrays | None:
        return next(self._left, None)


def own_precision(model: ir.Model) -> str | None:
    """Return the type that a model is quantized in already, as by quantization-aware training."""
    edit.infer_types(model)
    for node in model.graph.all_nodes():
        dtype = node.inputs[0].dtype if node.op_type == "DequantizeLinear" and node.inputs[0] is not None else None
        if dtype is not None and dtype != ir.DataType.INT32:  # a bias
            return _TYPES.get(dtype, dtype.name.lower())
    return None


def refuse_int8_convolutions(model: ir.Model, pinned: Pins, reason: str) -> None:
    """Refuse, before any calibration, the convolutions that the backend would fail to build."""
    kept = keep_fp32.find(model, pinned)
    if any(node.op_type.startswith("Conv") and node.name not in kept for node in model.graph):
        advice = "use fp16, bf16 or fp8, or quantize the rest alone with `keep_fp32: {op_types: [Conv]}`"
        raise BadSetting(("precision",), f"{reason}. Install one, {advice}.")


def calibrate(source: ir.Model, precision: str, method: str, feeds: Callable[[], Iterator[Arrays]]) -> ir.Model:
    """Return the quantized graph, which is float32 otherwise."""
    with tempfile.TemporaryDirectory() as folder, _modelopt("quantization", precision) as library:
        files.save(source, path := Path(folder, files.MODEL))
        with code.blaming("ModelOpt's calibration", "Use `precision: fp16` for this model."):
            library.quantize(
                str(path),
                precision,
                calibration_method="max" if method == "auto" else method,
                calibration_data_reader=_Reader(feeds),
                calibration_eps=["cpu"],
                high_precision_dtype="fp32",
                use_external_data_format=files.is_large(source),
                output_path=str(output := Path(folder, "quantized.onnx")),
                log_level="ERROR",
            )
        model = files.load_into_memory(output)
    for node in model.graph:
        scale = node.inputs[1] if node.op_type in ("QuantizeLinear", "DequantizeLinear") else None
        if scale is not None and scale.const_value is not None:
            floored = np.maximum(scale.const_value.numpy(), LEAST_SCALE)
            scale.const_value = ir.tensor(np.asarray(floored, np.float32), name=scale.name)
    edit.infer_types(model)
    return model


@contextmanager
def _modelopt(part: str, precision: str) -> Iterator[Any]:
    """Yield `modelopt.onnx.<part>`. It logs a missing GPU as an error, and each integer operator as a warning."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        try:
            # With TensorRT, it takes the operators that are plugins there, such as RoiAlign, for custom ones.
            library = import_without(f"modelopt.onnx.{part}", hidden="tensorrt")
        except ImportError as error:
            raise PipelineError(
                f"{precision} needs ModelOpt, which cannot be imported ({summary(error)}). "
                f"It needs Python 3.11 to 3.14. {install_extra('quantize')}"
            ) from None
        if lief := sys.modules.get("lief"):  # it would list its objects at exit, where we skip the last collection
            lief.disable_leak_warning()
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield library
    finally:
        logging.disable(before)
