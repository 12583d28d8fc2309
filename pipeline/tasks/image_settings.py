"""Find the `images` settings that give the same pixels as a model's own processor, if any do."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from pydantic import ValidationError

from pipeline.config.model import Images
from pipeline.data import images
from pipeline.tasks.processors import Pretrained

# Wide and tall, large and small, square, and with margins that round each way.
_PROBES = ((500, 375), (333, 500), (403, 301), (405, 300), (97, 131), (300, 300), (901, 203))
_MOST_LEVELS, _MEAN_LEVELS = 2, 0.35  # PyTorch and Pillow can round differently


def of(found: Pretrained) -> Images | None:
    draw = np.random.default_rng(0)  # noise shows any shift or other filter, and in this range no filter overshoots
    probes = [Image.fromarray(draw.integers(48, 208, (height, width, 3), np.uint8)) for width, height in _PROBES]
    try:
        given = [found.pixels(probe) for probe in probes]
    except ValueError:  # it does not take every size
        return None
    shapes = {(name, array.shape) for feed in given for name, array in feed.items()}
    name, shape = shapes.pop()
    if shapes or name != "pixel_values" or len(shape) != 4 or shape[1] != 3:
        return None
    pairs = [(probe, feed[name][0]) for probe, feed in zip(probes, given, strict=True)]
    return next((own for own in _candidates(found.of_images, shape[2:]) if all(_gives(own, *p) for p in pairs)), None)


def _gives(settings: Images, image: Image.Image, wanted: Any) -> bool:
    level = (settings.scale or 1) / np.reshape(settings.std, (-1, 1, 1))
    apart = np.abs(images.prepared(image, settings) - wanted) / level
    return bool(apart.max() <= _MOST_LEVELS + 0.01 and apart.mean() <= _MEAN_LEVELS)


def _candidates(processor: Any, size: tuple[int, ...]) -> Iterator[Images]:
    def setting(name: str) -> Any:
        of_timm = getattr(processor, "data_config", {})
        return getattr(processor, name, None) or of_timm.get(name.removeprefix("image_"))

    mean, std, scale = setting("image_mean"), setting("image_std"), setting("rescale_factor") or 1 / 255
    normal = {"mean": np.ravel(mean).tolist(), "std": np.ravel(std).tolist()}
    normal = normal if getattr(processor, "do_normalize", True) and mean and std else {}
    sides = {(setting("size") or {}).get("shortest_edge"), min(size), int(min(size) / (setting("crop_pct") or 1))}
    crops: list[dict[str, Any]] = [
        {"resize": "crop", "shorter_side": side, "margin": margin}
        for side in sorted(filter(None, sides))
        for margin in ("down", "nearest")
    ]
    for geometry, sampling in itertools.product([{"resize": "stretch"}, *crops], ("bilinear", "bicubic")):
        with contextlib.suppress(ValidationError):
            common = {"size": list(size), "layout": "nchw", "scale": scale, "interpolation": sampling}
            yield Images.model_validate({**common, **normal, **geometry})
