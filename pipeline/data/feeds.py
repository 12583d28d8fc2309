"""Read the `data` setting as a stream of feeds, as the user wrote them."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.config import locations
from pipeline.config.model import DataSettings
from pipeline.data import arrays, images
from pipeline.data.arrays import UNNAMED, StoredArray
from pipeline.errors import BadSetting
from pipeline.files import visible_files
from pipeline.runtime.manifest import Array
from pipeline.user import code

LABELS = "labels"
_ARRAY_SUFFIXES = (".npz", ".npy")


class Feed(NamedTuple):
    """Arrays by name, and where they came from. Stored arrays can be read until the next feed is asked for."""

    origin: str
    arrays: Mapping[str, Array | StoredArray]


def read(settings: DataSettings) -> Iterator[Feed]:
    assert settings.data
    if locations.function(settings.data):
        yield from _from_function(settings.data)
        return
    path = Path(settings.data)
    files = visible_files(path) if path.is_dir() else [path]
    stored = [file for file in files if file.suffix.lower() in _ARRAY_SUFFIXES]
    pictures = [file for file in files if file.suffix.lower() in images.SUFFIXES]
    if settings.images and pictures:
        for batch in images.batches(pictures, settings.images):
            yield Feed(f"the images in {path}", {UNNAMED: batch})
    elif settings.images:
        raise BadSetting(("data",), f"{path} holds no images ({', '.join(images.SUFFIXES)}). Correct the path.")
    elif stored:
        for file in stored:
            with arrays.opened(file) as named:
                yield Feed(str(file), named)
    elif pictures:
        raise BadSetting(
            ("images",),
            "say how the images become an input, as in training. For example:\n"
            "    images: {size: [224, 224], resize: crop, layout: nchw, scale: 0.00392156863}",
        )
    else:
        raise BadSetting(("data",), f"{path} holds no samples. Give .npz or .npy files, images, or file.py:function.")


def _from_function(name: str) -> Iterator[Feed]:
    result = code.call(name, {})
    if isinstance(result, Mapping) or hasattr(result, "shape"):
        result = [result]
    if not isinstance(result, Iterable):
        raise BadSetting(("data",), f"{name} returned {result!r}. It must yield dicts of arrays by input name.")
    with code.blaming(name):
        for number, item in enumerate(result, 1):
            origin = f"feed {number} of {name}"
            named = {UNNAMED: item} if hasattr(item, "shape") else item
            if not isinstance(named, Mapping):
                raise BadSetting(
                    ("data",),
                    f"{origin} is a {type(item).__name__}. Yield a dict of arrays by input name, "
                    f"with any targets under '{LABELS}'.",
                )
            yield Feed(origin, {str(key): _to_array(value) for key, value in named.items()})


def _to_array(value: Any) -> Array:
    """Copy a value out of any framework, since a generator may fill the same buffer again."""
    return np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
