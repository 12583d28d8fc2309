"""The settings of an engine, in the groups that the stages depend on."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, model_validator

from pipeline.config.build import BuildSettings
from pipeline.config.dims import Dims
from pipeline.config.fields import Count, Names, Number, Positive, Section, Share, listed, spelled
from pipeline.config.precision import PrecisionSettings
from pipeline.config.tolerances import Tolerances

MOST_NMS_CANDIDATES = 3839  # TensorRT's TopK gives 3,840, and the last one shows whether there were more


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


class Nms(Section):
    """The engine decodes boxes and runs greedy NMS. It gives `boxes`, `scores`, `labels`, `count` and `truncated`."""

    layout: Annotated[Literal["yolov8", "yolov5"], spelled(yolo11="yolov8", yolov11="yolov8", yolox="yolov5")] = (
        "yolov8"
    )
    """The model's output: [batch, 4 + classes, N] for yolov8, and [batch, N, 5 + classes] for yolov5."""
    output: str | None = None
    """The output that has the boxes. By default, the first."""
    min_score: Share = 0.25
    iou: Share = 0.7
    """A box is dropped if it overlaps a better one by more than this."""
    class_agnostic: bool = False
    """Boxes of different classes drop each other too."""
    max_detections: Count = 100
    max_candidates: Annotated[Count, Field(le=MOST_NMS_CANDIDATES)] = 1000
    """So many of the best boxes above `min_score` take part."""

    @model_validator(mode="after")
    def _check(self) -> Nms:
        if self.max_detections > self.max_candidates:
            raise ValueError(f"max_detections is above max_candidates, {self.max_candidates}. Raise that too.")
        return self


class Postprocess(Section):
    nms: Nms | None = None


class PixelSettings(Section):
    preprocess: Preprocess | None = None


class EngineOptions(BuildSettings, PrecisionSettings, PixelSettings):
    """Engine settings that every engine starts from."""

    postprocess: Postprocess = Postprocess()
    target: str | None = None
    """The kind of GPU, from `targets`, that alone builds and validates this engine."""
    optional: bool = False
    """Skip this engine, with the reason, on a machine that cannot build it."""
    dims: Dims = Field(default_factory=dict)
    """Overrides the model's."""
    tolerances: Tolerances = Field(default=Tolerances(), alias="validate")


class EngineSettings(EngineOptions):
    """One engine of a model."""

    model: str
