"""TensorFlow models: Keras, SavedModel, a function, a frozen graph, a TF1 checkpoint, or TFLite."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from pipeline.config.model import ModelSettings
from pipeline.errors import BadSetting
from pipeline.sources.base import Framework, SourceSpec

_LAST_TF2ONNX_OPSET = 18


class TensorFlow(SourceSpec):
    name = "tensorflow"
    module = "tensorflow"
    suffixes = (".keras", ".h5", ".hdf5", ".tflite", ".pb", ".meta")
    own_settings = ("weights", "opset", "signature", "custom_objects", "nchw")
    run_libraries = ("tensorflow", "keras")
    export_libraries = ("tf2onnx",)

    def framework(self) -> Framework:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # no start-up notices, unless the user has asked for them
        return super().framework()

    def check(self, model: ModelSettings) -> None:
        if (model.opset or 0) > _LAST_TF2ONNX_OPSET:
            raise BadSetting(("opset",), f"tf2onnx stops at opset {_LAST_TF2ONNX_OPSET}. Lower it.")

    def owns_object(self, model: object) -> bool:
        tf = sys.modules.get("tensorflow")
        return tf is not None and (
            isinstance(
                model, (tf.Module, tf.types.experimental.Callable, getattr(sys.modules.get("keras"), "Model", ()))
            )
            or hasattr(model, "signatures")  # a loaded SavedModel
        )

    def may_be_quantized(self, model: object) -> bool:
        return isinstance(model, Path) and model.suffix == ".tflite"

    def owns_file(self, path: Path) -> bool:
        return super().owns_file(path) or (path / "saved_model.pb").is_file()

    def companions(self, path: Path, setting: str) -> list[Path]:
        if path.name == "saved_model.pb":
            return [path.parent]
        prefix = path.with_suffix("") if path.suffix == ".meta" else path
        if setting in ("source", "weights") and Path(f"{prefix}.index").is_file():
            shards = [p for p in sorted(prefix.parent.iterdir()) if p.name.startswith(f"{prefix.name}.data-")]
            return [*([path] if path != prefix else []), Path(f"{prefix}.index"), *shards]
        return [path]


SPEC = TensorFlow()
