"""The settings of an engine, in the groups that the stages depend on."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, model_validator

from pipeline.config.dims import Dims
from pipeline.config.fields import (
    Bytes,
    FilePath,
    FunctionName,
    Integer,
    Names,
    Number,
    Positive,
    Section,
    listed,
    shorthand,
    spelled,
)

Precision = Annotated[Literal["fp32", "fp16"], spelled(float32="fp32", float="fp32", float16="fp16", half="fp16")]

# fp32 engines multiply in TF32, which keeps as many digits as fp16 does; fp16 also rounds every stored value.
DEFAULT_MAX_ERROR = {"fp32": 0.005, "fp16": 0.02}
SMALL_VALUES_FACTOR = 10


def _repair(value: Any) -> Any:
    return (
        {"off": False, "no": False, "false": False}.get(value.lower(), value.lower())
        if isinstance(value, str)
        else value
    )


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


class Tolerances(Section):
    """How far an engine may be from the source model."""

    max_error: Positive | None = None
    """Bounds |out - ref| / |ref| of each output, on the worst sample."""
    max_small_error: Positive | Literal[False] | None = None
    """Bounds the error of channels that are much smaller than the rest of their output."""
    min_cosine: Annotated[Positive, Field(le=1)] | None = None
    compare: FunctionName | None = None
    """`file.py:function` that replaces the error and shape checks."""
    compare_args: dict[str, JsonValue] = Field(default_factory=dict)
    deps: Annotated[tuple[FilePath, ...], listed(str)] = ()
    """Other files and folders that the function reads."""

    @model_validator(mode="after")
    def _check(self) -> Tolerances:
        if self.compare_args and not self.compare:
            raise ValueError("compare_args has no function to go to. Add `compare`, or remove it.")
        return self

    def with_defaults(self, precision: str) -> Tolerances:
        max_error = self.max_error or DEFAULT_MAX_ERROR[precision]
        # Capped, because an error of 1 is what a zeroed channel gives.
        small = max(max_error, min(SMALL_VALUES_FACTOR * max_error, 0.5))
        chosen = small if self.max_small_error is None else self.max_small_error
        return self.model_copy(update={"max_error": max_error, "max_small_error": chosen})


class Preprocess(Section):
    """The engine takes uint8 NHWC images, and computes (pixel * scale - mean) / std itself."""

    scale: Positive
    """0.00392156863 maps pixels to 0..1."""
    mean: Annotated[tuple[Number, ...], listed(float)] = (0.0,)
    std: Annotated[tuple[Positive, ...], listed(float)] = (1.0,)
    reverse_channels: bool = False
    """The engine takes BGR where the model takes RGB, or the other way round."""
    inputs: Names = ()
    """The image inputs, where the model has several."""


class PixelSettings(Section):
    preprocess: Preprocess | None = None


class PrecisionSettings(Section):
    precision: Precision = "fp32"
    repair: Annotated[Literal["cpu", False], shorthand(_repair, Literal["cpu", False])] = "cpu"
    """`cpu` keeps the nodes that would overflow in fp32; `false` converts them all."""
    io: Precision = "fp32"
    """`fp16` makes the float inputs and outputs fp16 too."""


class BuildSettings(Section):
    backend: Annotated[Literal["auto", "tensorrt", "rtx"], spelled(trt="tensorrt")] = "auto"
    path: Annotated[Literal["onnx"], spelled()] = "onnx"
    build: Build = Build()


class EngineOptions(BuildSettings, PrecisionSettings, PixelSettings):
    """Engine settings that every engine starts from."""

    optional: bool = False
    """Skip this engine, with the reason, on a machine that cannot build it."""
    dims: Dims = Field(default_factory=dict)
    """Overrides the model's."""
    tolerances: Tolerances = Field(default=Tolerances(), alias="validate")


class Engine(EngineOptions):
    """One engine of a model."""

    model: str


class Gate(Section):
    require_gpu: bool = False
    """Let only engines that have run on a GPU pass."""
