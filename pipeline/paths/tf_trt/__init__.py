"""TF-TRT: convert the SavedModel in an interpreter of its own, as TensorFlow dropped TF-TRT in 2.18."""

from __future__ import annotations

from pipeline import backends
from pipeline.config.build import BuildSettings
from pipeline.config.engine import EngineSettings
from pipeline.config.model import ModelSettings
from pipeline.errors import BadSetting
from pipeline.paths.base import Machine, PathSpec

_WAY_OUT = "`make tf-trt` creates one with 2.14; `path: onnx` needs none"


class TfTrt(PathSpec):
    name = "tf-trt"
    framework = "tensorflow"
    precisions = ("fp32", "fp16")
    options = frozenset(("workspace",))

    def check(self, engine: EngineSettings, model: ModelSettings) -> None:
        super().check(engine, model)
        if model.nchw or model.source.endswith(".tflite"):
            raise BadSetting(("path",), "tf-trt takes neither a TFLite file nor `nchw`. Use onnx.")

    def backend(self, wanted: str, machine: Machine) -> str:
        return "tensorrt"  # TensorFlow's own

    def libraries(self, backend: str) -> list[str]:
        return []

    def external_version(self, settings: BuildSettings, machine: Machine) -> str | None:
        from pipeline.runtime import tf_runner  # it imports NumPy

        return tf_runner.tensorflow_version(tf_runner.interpreter(str(machine.root / settings.python)))

    def why_gpu(self, settings: BuildSettings, precision: str, version: str | None) -> str | None:
        return None

    def missing_tool(self, settings: BuildSettings, machine: Machine) -> str | None:
        if not (version := self.external_version(settings, machine)):
            return f"{settings.python} is no Python environment with TensorFlow ({_WAY_OUT})"
        if backends.release(version) >= (2, 18):
            return f"{settings.python} has TensorFlow {version}, and TF-TRT was dropped in 2.18 ({_WAY_OUT})"
        return None


SPEC = TfTrt()
