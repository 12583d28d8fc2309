"""The settings of the build stage."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from pipeline import registry
from pipeline.config.dims import Dims
from pipeline.config.fields import Bytes, FilePath, FunctionName, Integer, Section, listed, one_of, shorthand, spelled


def _architecture(value: Any) -> str:
    """Take 8.9, 89, sm_89 and SM89 alike."""
    digits = str(value).lower().removeprefix("sm").lstrip("_").replace(".", "")
    if not digits.isdecimal() or len(digits) not in (2, 3):
        raise ValueError(f"expected a compute capability such as 8.9 or sm89, not {value!r}.")
    return f"{digits[:-1]}.{digits[-1]}"


class Dla(Section):
    core: Annotated[Integer, Field(ge=0)] = 0
    gpu_fallback: bool = True
    """Run the layers that DLA lacks on the GPU."""


class WeightStreaming(Section):
    budget: Bytes | Literal[0] | None = None
    """How much of the weights stays on the GPU. By default, up to half of its free memory."""


def _switch(section: type[Section]) -> BeforeValidator:
    """Take `true` for a section with its defaults, and `false` for none."""
    return shorthand(lambda value: {} if value is True else None if value is False else value, bool | section)


class Build(Section):
    """Options of the TensorRT builder."""

    workspace: Bytes | None = None
    """The most scratch memory that one layer may use, such as 4GiB."""
    optimization_level: Annotated[Integer, Field(ge=0, le=5)] | None = None
    tf32: bool = True
    """Let fp32 layers multiply in TF32."""
    aux_streams: Annotated[Integer, Field(ge=0)] | None = None
    tune: bool = False
    """Time candidates on the GPU, and keep the fastest one that passes."""
    sparsity: bool = False
    """Use sparse kernels for weights that are already 2:4 sparse."""
    architectures: Annotated[
        tuple[Annotated[str, shorthand(_architecture, str | float)], ...], listed(str | float)
    ] = ()
    """The compute capabilities that an RTX engine is built for."""
    hardware_compatibility: Annotated[Literal["ampere_plus", "same_compute_capability"] | None, spelled()] = None
    version_compatible: bool = False
    """Let later TensorRT releases of the same major version run the engine."""
    refit: bool = False
    """Let `Engine.load(weights=...)` replace the weights."""
    strip_weights: bool = False
    """Keep the weights out of the engine file, and refit them on load."""
    weight_streaming: Annotated[WeightStreaming | None, _switch(WeightStreaming)] = None
    dla: Annotated[Dla | None, _switch(Dla)] = None
    profiles: Annotated[tuple[Dims, ...], Field(max_length=16)] = ()
    """Optimization profiles, in place of those that `opt` gives."""
    timing_cache: bool | None = None
    """Keep TensorRT's layer timings between builds. It is on wherever the backend has any."""

    @model_validator(mode="after")
    def _check(self) -> Build:
        if self.tune and self.strip_weights:
            raise ValueError("`tune` and `strip_weights` do not go together. Remove one.")
        return self


class BuildSettings(Section):
    backend: Annotated[str, one_of({registry.AUTO: (), **registry.BACKENDS})] = registry.AUTO
    path: Annotated[str, one_of(registry.PATHS)] = next(iter(registry.PATHS))
    build: Build = Build()
    plugins: Annotated[tuple[FilePath, ...], listed(str)] = ()
    """Shared libraries and Python files that register TensorRT plugins."""
    network: FunctionName | None = None
    """For `path: network`: `file.py:function` that adds the layers."""
    require_full: bool = False
    """For `path: torch-tensorrt`: fail if any operator falls back to PyTorch."""
    python: FilePath = ".venv-tf-trt"
    """For `path: tf-trt`: the environment, or the interpreter, whose TensorFlow has TF-TRT."""
