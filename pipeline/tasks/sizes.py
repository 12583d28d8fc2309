"""Find the sizes of the inputs that a model's processor gives, by trying it on the most extreme files."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from pipeline.data.interface import BATCH, Declared
from pipeline.runtime.manifest import Arrays, Range
from pipeline.tasks.processors import Pretrained

# Up to sixteen times as wide as high, and the reverse. Odd sizes show whether the processor rounds to some step.
_PHOTOS = (
    *((4000, 250), (250, 4000), (1000, 250), (250, 1000), (2000, 2000), (150, 150)),
    *((503, 377), (377, 503), (641, 427), (427, 641)),
)
_SECONDS = (0.1, 30, 1.2345, 2.3456, 0.7891)


def of_images(found: Pretrained) -> dict[str, Any]:
    feeds = {}
    for size in _PHOTOS:
        with contextlib.suppress(ValueError):  # it does not take every size
            feeds[size] = found.pixels(Image.new("RGB", size))
    return _spanned(list(feeds.values()), list(feeds)) if feeds else {"limits": {}}


def of_audio(found: Pretrained) -> dict[str, Any]:
    waves = (np.sin(np.arange(int(found.of_audio.sampling_rate * length), dtype=np.float32)) for length in _SECONDS)
    return _spanned(list(map(found.features_of, waves)))


def _spanned(feeds: Sequence[Arrays], photos: Sequence[tuple[int, int]] = ()) -> dict[str, Any]:
    """Return a `Dataset`'s inputs and limits. An axis is named after the first input that has it."""
    names: dict[tuple[int, ...], str] = {}
    inputs = []
    for name, first in feeds[0].items():
        shape: list[int | str] = [BATCH]
        for axis in range(1, first.ndim):
            sizes = tuple(feed[name].shape[axis] for feed in feeds)
            shape.append(names.setdefault(sizes, f"{name}_{axis}") if len(set(sizes)) > 1 else sizes[0])
        inputs.append(Declared(name, None, tuple(shape)))
    follows_the_file = any(sizes == side for sizes in names for side in zip(*photos, strict=True))
    if not names or follows_the_file:  # a processor that does not resize has no limit
        return {"limits": {}}
    limits = {
        axis: Range(min(sizes), (), max(sizes), math.gcd(*(size - sizes[0] for size in sizes)))
        for sizes, axis in names.items()
    }
    return {"limits": limits, "inputs": inputs}
