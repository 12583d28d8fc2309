"""Image inputs that an engine takes as uint8 NHWC and normalises itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.config.engine import Preprocess
from pipeline.data.interface import Interface, Pixels
from pipeline.errors import BadSetting, suggest
from pipeline.runtime.manifest import Array, Arrays, Tensor

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_CHANNELS = (1, 3, 4)
_MARGIN = 2  # resizing in floating point overshoots 0 and 255 a little
_STRAY_SHARE = 0.01


def engine_interface(interface: Interface, settings: Preprocess | None) -> Interface:
    """Return the interface of an engine with this `preprocess` folded into it."""
    if settings is None:
        return interface
    images = {t.name: t for t in interface.inputs if len(t.shape) == 4 and t.dtype.startswith("float")}
    names = settings.inputs or (tuple(images) if len(images) == 1 else ())
    if not names or not set(names) <= images.keys():
        problem = f"name the image inputs, which are floats with 4 axes. {suggest(''.join(names), images)}"
        raise BadSetting(("preprocess", "inputs"), problem)
    pixels = {name: _pixels(images[name], settings) for name in names}
    _refuse_another_normalisation(interface.images, settings)
    inputs = tuple(
        Tensor(t.name, "uint8", tuple(t.shape[a] for a in TO_NHWC) if pixels[t.name].nchw else t.shape)
        if t.name in pixels
        else t
        for t in interface.inputs
    )
    return replace(interface, inputs=inputs, pixels=pixels, images=_as_raw(interface.images, settings))


def _refuse_another_normalisation(images: dict[str, Any], settings: Preprocess) -> None:
    """Validation would undo the settings on the samples, and so not see that real pixels come out wrong."""
    if not images:
        return
    own = {"scale": images["scale"] or 1, "mean": images["mean"], "std": images["std"]}
    ends = [(np.array([[0], [255]]) * side["scale"] - side["mean"]) / side["std"] for side in (own, dict(settings))]
    if np.abs(ends[0] - ends[1]).max() > np.ptp(ends[0], axis=0).min() / 255:
        problem = f"the samples are made with {', '.join(f'{key} {value}' for key, value in own.items())}."
        raise BadSetting(("preprocess",), f"{problem} Use those here too.")


def _as_raw(images: dict[str, Any], settings: Preprocess) -> dict[str, Any]:
    """Return how an image file becomes an input that the engine normalises itself."""
    if not images:
        return {}
    color = {"rgb": "bgr", "bgr": "rgb"}.get(images["color"]) if settings.reverse_channels else None
    raw = {"dtype": "uint8", "layout": "nhwc", "scale": None, "mean": [0.0], "std": [1.0]}
    return {**images, **raw, "color": color or images["color"]}


def _pixels(tensor: Tensor, settings: Preprocess) -> Pixels:
    nchw = tensor.shape[1] in _CHANNELS
    channels = tensor.shape[1 if nchw else 3]
    if (
        not isinstance(channels, int)
        or channels not in _CHANNELS
        or not {len(settings.mean), len(settings.std)} <= {1, channels}
    ):
        raise BadSetting(("preprocess",), f"{tensor} needs 1, 3 or 4 channels, and one mean and std or one for each.")
    mean, std = (np.broadcast_to(values, channels) for values in (settings.mean, settings.std))
    return Pixels(nchw, settings.reverse_channels, tuple(settings.scale / std), tuple(-mean / std), tensor.dtype)


def to_model(feed: Mapping[str, Array], interface: Interface) -> Arrays:
    """Do on the host what the engine does to its pixels."""
    feed = dict(feed)
    for name, pixels in interface.pixels.items():
        values = (feed[name][..., :: -1 if pixels.reverse else 1] * np.array(pixels.gain) + pixels.offset).astype(
            pixels.dtype
        )
        feed[name] = np.ascontiguousarray(values.transpose(TO_NCHW)) if pixels.nchw else values
    return feed


def to_engine(feed: Mapping[str, Array], interface: Interface) -> Arrays:
    """Turn the model's normalised samples back into pixels. Samples that do not fit show wrong settings."""
    feed = dict(feed)
    for name, pixels in interface.pixels.items():
        values = (
            (feed[name].transpose(TO_NHWC) if pixels.nchw else feed[name]) - np.array(pixels.offset)
        ) / pixels.gain
        if not interface.random and np.mean((values < -_MARGIN) | (values > 255 + _MARGIN)) > _STRAY_SHARE:
            raise BadSetting(
                ("preprocess",),
                f"undoing this on the samples of '{name}' gives pixels from "
                f"{values.min():.0f} to {values.max():.0f}, "
                "not 0 to 255. Use the scale, mean and std that the samples were made with.",
            )
        feed[name] = np.ascontiguousarray(values.round().clip(0, 255)[..., :: -1 if pixels.reverse else 1], np.uint8)
    return feed
