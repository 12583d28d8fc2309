"""What a model takes and gives, with every dynamic axis named."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pipeline.files import read_json, write_json
from pipeline.runtime.manifest import Bounds, Range, Tensor

FILE_NAME = "interface.json"
BATCH = "batch"


@dataclass(frozen=True)
class Declared:
    """What a model or `inputs` says about a tensor. None is unknown; in a shape, a dynamic axis with no name."""

    name: str
    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None


@dataclass(frozen=True)
class Pixels:
    """How an engine turns a uint8 NHWC input into the model's: pixel * gain + offset, by channel."""

    nchw: bool
    reverse: bool
    gain: tuple[float, ...]
    offset: tuple[float, ...]
    dtype: str


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Tensor, ...]
    batch: str | None  # the dynamic axis that holds independent samples
    fixed_batch: int | None  # the size of axis 0, where that is a batch of one size only
    ranges: dict[str, Range]  # the default for each dynamic axis
    values: dict[str, Bounds]  # the range of each input that could set a shape
    random: bool  # there is no data, and inputs are random
    outputs: tuple[Tensor, ...] = ()
    nhwc: tuple[str, ...] = ()  # inputs that the model itself takes channels-last
    stated_values: tuple[str, ...] = ()  # inputs whose range of values the user has given
    pixels: dict[str, Pixels] = field(default_factory=dict)
    mixes_samples: bool = False  # by design, as where one quantization scale is taken over the whole batch
    state: dict[str, str] = field(default_factory=dict)  # each input that an output is fed back to, with that output
    task: dict[str, Any] = field(default_factory=dict)  # what a server must know of the model's task
    images: dict[str, Any] = field(default_factory=dict)  # how an image file becomes the input
    nms: dict[str, Any] = field(default_factory=dict)  # the settings of the NMS that ends the engine
    constants: dict[str, Any] = field(default_factory=dict)  # the Python values in every feed
    call: dict[str, Any] = field(default_factory=dict)  # how an application calls the module
    python_numbers: tuple[str, ...] = ()  # the inputs that the model itself is given as such

    def batch_axis(self, tensor: Tensor) -> int | None:
        """Return the axis of an input along which its samples lie."""
        if self.batch in tensor.shape:
            return tensor.shape.index(self.batch)
        return 0 if self.fixed_batch and tensor.shape[:1] == (self.fixed_batch,) else None

    def save(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Interface:
        record = read_json(folder / FILE_NAME)
        return cls(
            inputs=tuple(map(Tensor.from_json, record["inputs"])),
            batch=record["batch"],
            fixed_batch=record["fixed_batch"],
            ranges={name: Range.from_json(sizes) for name, sizes in record["ranges"].items()},
            values={name: Bounds.from_json(bounds) for name, bounds in record["values"].items()},
            random=record["random"],
            outputs=tuple(map(Tensor.from_json, record["outputs"])),
            nhwc=tuple(record["nhwc"]),
            stated_values=tuple(record["stated_values"]),
            pixels={name: Pixels(**steps) for name, steps in record["pixels"].items()},
            python_numbers=tuple(record.get("python_numbers", ())),
            mixes_samples=record.get("mixes_samples", False),
            **{key: record.get(key, {}) for key in ("state", "task", "images", "nms", "constants", "call")},
        )
