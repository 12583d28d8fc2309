"""The settings of an engine, in the groups that the stages depend on."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from pipeline.config.build import Build, BuildSettings
from pipeline.config.dims import Dims
from pipeline.config.fields import Names, Number, Positive, Section, listed
from pipeline.config.precision import Precision, PrecisionSettings
from pipeline.config.release import Gate
from pipeline.config.tolerances import DEFAULT_MAX_ERROR, SMALL_VALUES_FACTOR, Tolerances

__all__ = [
    "DEFAULT_MAX_ERROR",
    "SMALL_VALUES_FACTOR",
    "Build",
    "BuildSettings",
    "Engine",
    "EngineOptions",
    "Gate",
    "PixelSettings",
    "Precision",
    "PrecisionSettings",
    "Preprocess",
    "Tolerances",
]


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


class EngineOptions(BuildSettings, PrecisionSettings, PixelSettings):
    """Engine settings that every engine starts from."""

    target: str | None = None
    """The kind of GPU, from `targets`, that alone builds and validates this engine."""
    optional: bool = False
    """Skip this engine, with the reason, on a machine that cannot build it."""
    dims: Dims = Field(default_factory=dict)
    """Overrides the model's."""
    tolerances: Tolerances = Field(default=Tolerances(), alias="validate")


class Engine(EngineOptions):
    """One engine of a model."""

    model: str
