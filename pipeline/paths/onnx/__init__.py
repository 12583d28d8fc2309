"""The main path: TensorRT parses an ONNX graph."""

from __future__ import annotations

from pipeline.paths.base import PathSpec


class OnnxPath(PathSpec):
    name = "onnx"
    uses_onnx = True
    portable = True
    precisions = ("fp32", "fp16", "bf16", "int8", "fp8")
    takes_plugins = True


SPEC = OnnxPath()
