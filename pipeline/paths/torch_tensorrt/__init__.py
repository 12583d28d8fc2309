"""Torch-TensorRT: compile the module itself through dynamo. Operators that TensorRT lacks stay in PyTorch."""

from __future__ import annotations

from pipeline import backends, registry
from pipeline.config.build import BuildSettings
from pipeline.paths.base import Machine, PathSpec


def _installed_backend(machine: Machine) -> str | None:
    """Its flavours share one module name, so the package tells them apart."""
    flavours = (spec.name for spec in reversed(backends.every()) if machine.version(spec.torch_tensorrt_package))
    return next(flavours, None)


class TorchTensorRT(PathSpec):
    name = "torch-tensorrt"
    framework = "torch"
    uses_source = True
    first_gpu_only = True
    precisions = ("fp32", "fp16", "bf16")
    options = frozenset(("workspace", "optimization_level", "tf32", "aux_streams", "sparsity"))
    own_settings = ("require_full",)
    validate_again_after_jit = True

    def backend(self, wanted: str, machine: Machine) -> str:
        return (_installed_backend(machine) or wanted) if wanted == registry.AUTO else wanted

    def libraries(self, backend: str) -> list[str]:
        return [*super().libraries(backend), "torch", "torch_tensorrt"]

    def why_gpu(self, settings: BuildSettings, precision: str, version: str | None) -> str | None:
        return "Torch-TensorRT compiles only on a GPU"

    def missing_tool(self, settings: BuildSettings, machine: Machine) -> str | None:
        if machine.gpu and _installed_backend(machine) != settings.backend:
            package = backends.named(settings.backend).torch_tensorrt_package
            return f"{package} is not installed (pip install {package})"
        return None


SPEC = TorchTensorRT()
