"""What each backend and each kind of GPU can build. docs/support.md says how each fact is known."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.config.engine import Engine
from pipeline.config.precision import QUANTIZED
from pipeline.errors import BadSetting
from pipeline.runtime import trt

_LEAST_CAPABILITY = {"fp32": (0,), "fp16": (0,), "bf16": (8, 0), "int8": (0,), "fp8": (8, 9)}
_ONLY_ON = {
    "architectures": "rtx",
    "hardware_compatibility": "tensorrt",
    "version_compatible": "tensorrt",
    "dla": "tensorrt",
    "timing_cache": "tensorrt",
    "sparsity": "tensorrt",
}


def refusal(engine: Engine, backend: str, gpu: Mapping[str, str] | None) -> BadSetting | None:
    """Return the fault in asking this of a backend, on a machine with this GPU."""
    for option, only in _ONLY_ON.items():
        if getattr(engine.build, option) and only != backend and engine.path != "tf-trt":
            problem = f"{trt.TITLES[backend]} lacks this option. Remove it, or use `backend: {only}`."
            return BadSetting(("build", option), problem)
    targets = {f"compute capability {number} in `build.architectures`": number for number in engine.build.architectures}
    if gpu:
        targets[f"this machine's {gpu['name']}"] = gpu["compute_capability"]
    for target, capability in targets.items():
        able = [name for name, least in _LEAST_CAPABILITY.items() if trt.release(capability) >= least]
        if engine.precision not in able:
            least = ".".join(map(str, _LEAST_CAPABILITY[engine.precision]))
            problem = f"{engine.precision} needs compute capability {least} or later, and {target} can do"
            return BadSetting(("precision",), f"{problem} {', '.join(able)}. Choose one of those.")
    return None


def why_gpu(settings: Mapping[str, Any], version: str | None) -> str | None:
    """Return why a build with these settings needs a GPU, if it does. `version` is the backend's."""
    options = settings["build"]
    if settings["path"] == "torch-tensorrt":
        return "Torch-TensorRT compiles only on a GPU"
    if options["tune"]:
        return "`build.tune` times candidates on a GPU"
    if settings["backend"] == "tensorrt":
        return "TensorRT, unlike `backend: rtx`, builds only on a GPU"
    if options["refit"] or options["strip_weights"]:
        return "TensorRT-RTX builds refittable and stripped engines only on a GPU"
    if settings["precision"] in QUANTIZED and version and trt.release(version) < (1, 5):
        return f"TensorRT-RTX 1.4, unlike later releases, builds {settings['precision']} only on a GPU"
    return None
