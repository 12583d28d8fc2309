"""ONNX models: a file, or a ModelProto."""

from __future__ import annotations

import sys
from pathlib import Path

from pipeline.sources.base import SourceSpec


class Onnx(SourceSpec):
    name = "onnx"
    module = "onnx"
    suffixes = (".onnx",)
    run_libraries = ("onnx", "onnx_ir", "onnxruntime")

    def owns_object(self, model: object) -> bool:
        return isinstance(model, getattr(sys.modules.get("onnx"), "ModelProto", ()))

    def may_be_quantized(self, model: object) -> bool:
        import onnx

        proto = onnx.load(model, load_external_data=False) if isinstance(model, Path) else model
        return not isinstance(proto, onnx.ModelProto) or any(n.op_type == "DequantizeLinear" for n in proto.graph.node)

    def external_files(self, path: Path) -> list[str]:
        from pipeline.graph import files  # slow to import, and needed only when the model has changed

        return files.external_files(path)


SPEC = Onnx()
