"""The settings of a model, in the groups that the stages depend on."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from pipeline import registry
from pipeline.config.dims import Dims
from pipeline.config.fields import (
    Count,
    FileOrFunction,
    FilePath,
    FunctionName,
    Integer,
    Names,
    Number,
    Positive,
    Section,
    listed,
    one_of,
    shorthand,
    spelled,
)

DType = Annotated[
    Literal["float32", "float16", "float64", "int64", "int32", "int8", "uint8", "bool"],
    spelled(
        fp32="float32", float="float32", fp16="float16", half="float16", fp64="float64", double="float64", long="int64"
    ),
]
Integers = Annotated[tuple[Integer, ...], listed(int)]


def _axis(value: Any) -> int | str:
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if (type(value) is int and value > 0) or (isinstance(value, str) and re.fullmatch(r"[^\W\d][\w.]*", value)):
        return value
    raise ValueError(f"an axis is a size from 1 up, or a name such as batch if it is dynamic, not {value!r}.")


def _commit(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{40}", text):
        raise ValueError(f"'{text}' can move. Give the commit's 40 hex digits, from the model's page on the hub.")
    return text


class Values(Section):
    """The range of an input whose values set a shape."""

    min: Integers
    opt: Integers | None = None
    max: Integers

    @model_validator(mode="after")
    def _check(self) -> Values:
        points = (self.min, self.opt or self.max, self.max)
        if len(set(map(len, points))) > 1 or not all(a <= b <= c for a, b, c in zip(*points, strict=True)):
            raise ValueError("min, opt and max need the same length, with min <= opt <= max in each place.")
        return self


class Input(Section):
    """What the model or the data leaves open about one input."""

    shape: tuple[Annotated[int | str, BeforeValidator(_axis)], ...] | None = None
    """Sizes, and names for dynamic axes. The axis named `batch` holds independent samples."""
    dtype: DType | None = None
    values: Values | None = None


class Images(Section):
    """How a folder of images becomes an input: resize, then (pixel * scale - mean) / std."""

    size: Annotated[tuple[Count, Count], shorthand(lambda v: [v, v] if isinstance(v, int) else v, int | list[int])]
    """Height and width."""
    resize: Annotated[Literal["stretch", "crop", "letterbox", "fit"], spelled()]
    layout: Annotated[Literal["nchw", "nhwc"], spelled(chw="nchw", hwc="nhwc")]
    scale: Positive | None = None
    """0.00392156863 maps pixels to 0..1. Needed unless `dtype` is uint8."""
    mean: Annotated[tuple[Number, ...], listed(float)] = (0.0,)
    std: Annotated[tuple[Positive, ...], listed(float)] = (1.0,)
    dtype: Annotated[Literal["float32", "uint8"], spelled(fp32="float32")] = "float32"
    color: Annotated[Literal["rgb", "bgr", "gray"], spelled(grey="gray")] = "rgb"
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest", "opencv"], spelled()] | None = None
    """Pillow's, or `opencv`: bilinear with no antialiasing. The default is that for `letterbox`, else `bilinear`."""
    crop_fraction: Annotated[Positive, Field(le=1)] = 1.0
    """With `resize: crop`, the share of the shorter side that is kept."""
    shorter_side: Count | None = None
    """With `resize: crop`, scale the shorter side to this, and cut in whole pixels, as torchvision does."""
    margin: Literal["nearest", "down"] = "nearest"
    """How that cut rounds half a pixel. Transformers rounds down."""
    pad: Annotated[Integer, Field(ge=0, le=255)] = 114
    """With `resize: letterbox`, the pixel value of the bars."""

    NEEDED: ClassVar[tuple[str, ...]] = ("size", "resize", "layout", "scale")

    @property
    def sampling(self) -> str:
        return self.interpolation or ("opencv" if self.resize == "letterbox" else "bilinear")

    @property
    def mode(self) -> str:
        """Pillow's."""
        return "L" if self.color == "gray" else "RGB"

    def to_json(self) -> dict[str, Any]:
        """Servers of release 0.2 refuse a key that they do not know."""
        return self.model_dump(mode="json", exclude=set() if self.shorter_side else {"shorter_side", "margin"})

    @classmethod
    def described(cls, keys: Iterable[str]) -> str:
        """List some keys, each with the values that it takes."""
        hints = {"size": "height and width", "scale": "0.00392156863 for pixels from 0 to 1, or 1 for 0 to 255"}
        return "; ".join(
            f"{key} ({hints.get(key) or ', '.join(get_args(cls.model_fields[key].annotation))})" for key in keys
        )

    @model_validator(mode="before")
    @classmethod
    def _name_all_that_is_missing(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.keys() <= cls.model_fields.keys():  # a misspelt key says more
            is_raw = str(given.get("dtype")).lower() == "uint8"
            if missing := [key for key in cls.NEEDED if given.get(key) is None and not (key == "scale" and is_raw)]:
                raise ValueError(f"add {cls.described(missing)}.")
        return given

    @model_validator(mode="after")
    def _check(self) -> Images:
        channels = 1 if self.color == "gray" else 3
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise ValueError(f"mean and std need one value, or one for each of the {channels} channels.")
        if self.shorter_side and (
            self.resize != "crop" or self.crop_fraction != 1 or self.shorter_side < max(self.size)
        ):
            raise ValueError("shorter_side needs `resize: crop`, no crop_fraction, and a size that fits inside it.")
        if self.dtype == "uint8" and (self.scale or self.mean != (0,) or self.std != (1,)):
            raise ValueError("uint8 pixels cannot be normalised. Remove scale, mean and std, or the dtype.")
        return self


class SourceSettings(Section):
    framework: Annotated[str, one_of(registry.SOURCES)]
    source: FileOrFunction
    """`file.py:function` that returns the model, a model file or folder, or `hf://owner/name`."""
    task: Annotated[str, one_of(registry.TASKS)] | None = None
    """What the model is for. It sets the inputs, the outputs, and how `data` is read."""
    max_length: Count | None = None
    """The most tokens of a task's text, or of its prompt and answer together. By default, the model's own limit."""
    part: str | None = None
    """The part of a task's model that is several engines, such as `encoder`. A project builds them all."""
    run: FunctionName | None = None
    """`file.py:function` that takes the application that `source` returns, and makes real calls of it."""
    module: str | None = None
    """The attribute path of the module in that application to convert, or `self`. Its calls are the samples.
    With `#2` after it, they are those of its second most frequent signature."""
    except_inside: Names = ()
    """Other modules, by attribute path, whose calls of `module` are no samples."""
    state: dict[str, str] = Field(default_factory=dict)
    """Each input that carries state, with the output that is fed back to it."""
    args: dict[str, JsonValue] | list[JsonValue] = Field(default_factory=dict)
    """Arguments of the `source` function."""
    weights: FilePath | None = None
    trust_code: bool = False
    """Let a model file that should be data run code: a pickle, a Keras Lambda layer, an embedding's own modules."""
    revision: Annotated[str, AfterValidator(_commit)] | None = None
    """The commit of a hub model."""
    deps: Annotated[tuple[FilePath, ...], listed(str)] = ()
    """Other files and folders that the functions read."""
    inputs: dict[str, Input] = Field(default_factory=dict)
    constants: Names = ()
    """Python numbers and flags in a PyTorch model's feeds that are built into the engine."""
    outputs: Names = ()
    """Keep only these outputs. For a model whose outputs have no names, their names in order."""
    signature: str | None = None
    """The signature of a SavedModel or TFLite file."""
    custom_objects: Annotated[tuple[FunctionName, ...], listed(str)] = ()
    """Custom Keras layers, as `file.py:Class`."""
    nchw: Names = ()
    """NHWC inputs of a TensorFlow model that the engine takes as NCHW."""


class DataSettings(Section):
    data: FileOrFunction | None = None
    """`file.py:function` that yields feeds, an .npz or .npy file, a text file, or a folder of arrays, images
    or audio."""
    images: Images | None = None
    labels: FilePath | None = None
    """The boxes in a folder of `images`: a COCO file, or a folder of YOLO files."""
    max_samples: Count | None = None
    """Use only the first samples."""
    dims: Dims = Field(default_factory=dict)


class ExportSettings(Section):
    exporter: Annotated[Literal["auto", "dynamo", "torchscript"], spelled()] = "auto"
    """The PyTorch exporter. `auto` tries dynamo, then torchscript."""
    opset: Annotated[Integer, Field(ge=13, le=25)] | None = None


class ModelSettings(ExportSettings, DataSettings, SourceSettings):
    """A trained model and its samples."""

    skip_rewrites: Annotated[tuple[Annotated[str, one_of(dict.fromkeys(registry.REWRITES, ()))], ...], listed(str)] = ()
    """Rewrites that are not applied to the graph."""
    parts: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)
    """For a model that is several engines: each part's name, and the settings in which it differs."""
    deploy: str | tuple[str, ...] | None = None
    """The engine that is packaged, or one for each target."""

    @model_validator(mode="before")
    @classmethod
    def _take_the_calls_as_data(cls, given: Any) -> Any:
        return {"data": given["run"], **given} if isinstance(given, dict) and given.get("run") else given
