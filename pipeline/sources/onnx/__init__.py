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

    def external_files(self, path: Path) -> list[str]:
        from pipeline.graph import files  # slow to import, and needed only when the model has changed

        return files.external_files(path)


SPEC = Onnx()
