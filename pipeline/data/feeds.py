"""Read samples as a stream of feeds: arrays by input name, as the user wrote them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.config import locations
from pipeline.config.model import DataSettings, Images
from pipeline.data import arrays, folders, images
from pipeline.data.arrays import UNNAMED, StoredArray
from pipeline.data.interface import Declared
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Array, Range
from pipeline.runtime.signature import flattened, is_same_value
from pipeline.user import code

LABELS = "labels"


class Feed(NamedTuple):
    """Arrays by name, and where they came from. Stored arrays can be read until the next feed is asked for."""

    origin: str
    arrays: Mapping[str, Array | StoredArray]
    values: Mapping[str, Any] = {}  # those of them that were written as Python values, such as None or 3


class Spooled(NamedTuple):
    origin: str
    names: list[str]  # of the arrays in the file
    values: Mapping[str, Any]
    file: Path


@dataclass(frozen=True)
class Dataset:
    """A model's samples, which can be read any number of times."""

    settings: DataSettings
    spooled: list[Spooled] | None = None
    reader: Callable[[], Iterator[Feed]] | None = None  # takes the place of `data`, as a task's tokenizer does
    limits: Mapping[str, Range] = field(default_factory=dict)  # the model's own, in place of the samples' ranges
    task: Mapping[str, Any] = field(default_factory=dict)  # for the manifest
    processor: Any = None  # of Transformers: what a task prepares its samples with, to be saved beside the engine
    images: Images | None = None  # the settings that do what that processor does
    call: Mapping[str, Any] = field(default_factory=dict)  # for the manifest of an application's module
    inputs: list[Declared] | None = None  # what that tokenizer gives, for a model that does not list its own

    @classmethod
    def spool(cls, settings: DataSettings, samples: object, folder: Path) -> Dataset:
        """Write feeds from memory to a folder, as an iterator can be read only once and a loader may shuffle."""
        folder.mkdir()
        spooled: list[Spooled] = []
        for feed in itertools.islice(_feeds_in(samples, str(settings.data)), settings.max_samples):
            spooled.append(Spooled(feed.origin, list(feed.arrays), feed.values, file := folder / f"{len(spooled)}.npz"))
            np.savez(file, *map(np.asarray, feed.arrays.values()))
        return cls(settings, spooled)

    def without(self, constants: Mapping[str, Any]) -> Dataset:
        """Leave out the constants, after checking that every feed has the same."""

        def read() -> Iterator[Feed]:
            for feed in self.feeds():
                for name, value in constants.items():
                    if name not in feed.values or not is_same_value(feed.values[name], value):
                        problem = f"'{name}' is a Python value, and so a constant of the engine, but {feed.origin} does"
                        raise BadSetting(("data",), f"{problem} not have {name}={value!r}. Build an engine for each.")
                yield Feed(feed.origin, {name: a for name, a in feed.arrays.items() if name not in constants})

        return replace(self, reader=read) if constants else self

    def feeds(self) -> Iterator[Feed]:
        if self.reader:
            yield from self.reader()
            return
        assert self.settings.data
        if self.spooled is not None:
            for origin, names, values, file in self.spooled:
                with arrays.opened(file) as stored:
                    yield Feed(origin, dict(zip(names, stored.values(), strict=True)), values)
        elif locations.function(self.settings.data):
            yield from _feeds_in(code.call(self.settings.data, {}), self.settings.data)
        elif self.settings.images:
            for batch in images.batches(folders.sample_files(self.settings), self.settings.images):
                yield Feed(f"the images in {self.settings.data}", {UNNAMED: batch})
        else:
            for file in folders.sample_files(self.settings):
                with arrays.opened(file) as stored:
                    yield Feed(str(file), stored)


def _feeds_in(result: object, name: str) -> Iterator[Feed]:
    """Take one feed, one array, or an iterable of either or of (inputs, labels) pairs."""
    if isinstance(result, Mapping) or hasattr(result, "shape"):
        result = [result]
    if not isinstance(result, Iterable):
        raise BadSetting(("data",), f"{name} returned {result!r}. It must yield dicts of arrays by input name.")
    with code.blaming(name):
        for number, item in enumerate(result, 1):
            origin = f"feed {number} of {name}"
            named = {UNNAMED: item} if hasattr(item, "shape") else item
            if isinstance(item, tuple | list) and len(item) == 2 and _are_class_labels(*item):
                named = {UNNAMED: item[0], LABELS: item[1]}
            if not isinstance(named, Mapping):
                raise BadSetting(
                    ("data",),
                    f"{origin} is a {type(item).__name__}. Yield a dict of arrays by input name, "
                    f"with any targets under '{LABELS}'.",
                )
            for part in _one_by_one(flattened(named)):
                values = {key: value for key, value in part.items() if _is_python_value(value) and key != LABELS}
                yield Feed(origin, {key: _to_array(value) for key, value in part.items()}, values)


def _is_python_value(value: object) -> bool:
    """A list of numbers is an array."""
    if isinstance(value, list | tuple):
        return all(item is None or isinstance(item, str) for item in value)
    return value is None or type(value) in (bool, int, float, str) or (type(value) is dict and not value)


def _one_by_one(named: Mapping[Any, Any]) -> list[Mapping[Any, Any]]:
    """A lone list of images of different sizes is one feed for each."""
    for name, items in named.items() if len(named) == 1 else ():
        if isinstance(items, list | tuple) and len({tuple(getattr(item, "shape", ())) for item in items}) > 1:
            return [{name: _to_array(item)[None]} for item in items]
    return [named]


def _are_class_labels(inputs: object, labels: object) -> bool:
    """Whether a pair is what a classifier's loader yields: a batch, and one integer for each of its samples."""
    if not (hasattr(inputs, "shape") and hasattr(labels, "shape")):
        return False
    array = _to_array(labels)
    return len(inputs.shape) > 1 and array.shape == tuple(inputs.shape[:1]) and array.dtype.kind in "iu"


def _to_array(value: Any) -> Array:
    """Copy a value out of any framework, since a generator may fill the same buffer again."""
    if hasattr(value, "detach"):
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).detach().cpu().numpy()
    array = np.array(value)
    return array.astype(str) if array.dtype.hasobject else array  # refused later, if the model takes it
