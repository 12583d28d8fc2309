"""The inputs of `infer`: from array files, from images, or random."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from pipeline.cli import trtexec
from pipeline.config.model import Images
from pipeline.console import warn
from pipeline.data import align, arrays, feeds, images, synthetic
from pipeline.errors import BadSetting, SettingsError
from pipeline.runtime.manifest import Array, Arrays, Manifest, Shape, Tensor

_CHANNELS = (1, 3)


def random(manifest: Manifest, shapes: Mapping[str, Shape]) -> Arrays:
    """Seeded inputs. An axis that `shapes` leaves open has the size that it has in another input, or its tuned one."""
    tuned, generator, feed = manifest.profiles[0], np.random.default_rng(0), {}
    sizes: dict[str, int] = {}
    for tensor in sorted(manifest.inputs, key=lambda tensor: tensor.name in shapes):
        shape = tuned.shapes[tensor.name].opt if tensor.name in tuned.values else shapes.get(tensor.name)
        pairs = zip(tensor.shape, tuned.shapes[tensor.name].opt if shape is None else shape, strict=False)
        sizes |= {axis: size for axis, size in pairs if isinstance(axis, str)}
    for tensor in manifest.inputs:
        if tensor.name in tuned.values:
            values = shapes.get(tensor.name, tuned.values[tensor.name].opt)
            feed[tensor.name] = np.array(values, tensor.dtype).reshape(-1 if tensor.shape else ())
        else:
            feed[tensor.name] = synthetic.random(generator, shapes.get(tensor.name, tensor.at(sizes)), tensor.dtype)
    return feed


def read(manifest: Manifest, options: Namespace) -> tuple[Arrays, str]:
    """Return all samples as one feed, and where they came from."""
    for path in options.input:
        if not path.is_file():
            raise SettingsError(f"--input: {path} is not a file.")
    sized = any(size is not None for size in (options.b, options.h, options.w, options.c))
    if not options.input:
        shapes = trtexec.shapes("shapes", options.shapes, [tensor.name for tensor in manifest.inputs])
        return random(manifest, shapes | (_image_shape(manifest, options) if sized else {})), "random input"
    if all(path.suffix.lower() in images.SUFFIXES for path in options.input):
        return _from_images(manifest, options)
    if len(options.input) > 1 or options.input[0].suffix.lower() not in (".npz", ".npy"):
        raise SettingsError(f"--input takes one .npz or .npy file, or images ({', '.join(images.SUFFIXES)}).")
    if sized or options.shapes:
        raise SettingsError(f"The arrays in {options.input[0]} have shapes of their own. Remove the sizes.")
    return _from_arrays(manifest, options.input[0]), str(options.input[0])


def _from_arrays(manifest: Manifest, path: Path) -> Arrays:
    try:
        with arrays.opened(path) as stored:
            found = align.align(feeds.Feed(str(path), stored), manifest.inputs)
            feed = {t.name: align.cast(np.asarray(found.inputs[t.name]), t, str(path)) for t in manifest.inputs}
    except BadSetting as error:
        takes = "; ".join(map(str, manifest.inputs))
        raise SettingsError(f"{error.problem.partition(' Correct the data')[0]} The engine takes {takes}.") from None
    if found.unused:
        warn(f"{path} holds {', '.join(map(repr, found.unused))}, which the engine does not take.")
    return feed


def _image_input(manifest: Manifest) -> Tensor:
    found = [tensor for tensor in manifest.inputs if len(tensor.shape) == 4]
    if len(found) != 1:
        takes = "; ".join(map(str, manifest.inputs))
        raise SettingsError(
            f"This needs one input with four axes, and the engine takes {takes}. Use --shapes or an .npz."
        )
    return found[0]


def _image_shape(manifest: Manifest, options: Namespace) -> dict[str, Shape]:
    tensor = _image_input(manifest)
    tuned = manifest.profiles[0].shapes[tensor.name].opt

    def shape(order: str) -> Shape:
        return tuple(getattr(options, letter) or size for letter, size in zip(order, tuned, strict=True))

    def fits(shape: Shape) -> bool:
        return any(profile.shapes[tensor.name].holds(shape) for profile in manifest.profiles)

    wanted, other = (shape("bchw"), shape("bhwc")) if options.torch_mode else (shape("bhwc"), shape("bchw"))
    if not fits(wanted) and fits(other):
        layout, change = ("NCHW", "Remove") if options.torch_mode else ("NHWC", "Add")
        raise SettingsError(
            f"As {layout} the sizes give {list(wanted)}, and the engine takes {tensor}. {change} --torch_mode."
        )
    return {tensor.name: wanted}


def _from_images(manifest: Manifest, options: Namespace) -> tuple[Arrays, str]:
    tensor = _image_input(manifest)
    if len(manifest.inputs) > 1:
        raise SettingsError(f"The engine takes more than '{tensor.name}'. Put all its inputs in an .npz.")
    tuned = manifest.profiles[0].shapes[tensor.name].opt
    first = options.torch_mode or (tuned[1] in _CHANNELS and tuned[3] not in _CHANNELS)
    channels, height, width = tuned[1:] if first else (tuned[3], *tuned[1:3])
    if channels not in _CHANNELS:
        raise SettingsError(f"The engine takes {tensor}, which is no image of 1 or 3 channels. Use an .npz.")
    raw = tensor.dtype == "uint8"
    stated = {name: getattr(options, name) for name in ("scale", "mean", "std") if getattr(options, name) is not None}
    try:
        settings = Images.model_validate(
            {
                "size": (options.h or height, options.w or width),
                "resize": options.resize,
                "layout": "nchw" if first else "nhwc",
                "color": "gray" if channels == 1 else "bgr" if options.bgr else "rgb",
                **({"dtype": "uint8"} if raw else {"scale": 1 / 255}),
                **stated,
            }
        )
    except ValidationError as error:
        raise SettingsError(
            f"--scale, --mean, --std: {error.errors()[0]['msg'].removeprefix('Value error, ')}"
        ) from None
    batch = np.stack([images.load(path, settings) for path in options.input]).astype(tensor.dtype)
    steps = "" if raw else f", as (pixel * {settings.scale:.6g} - {list(settings.mean)}) / {list(settings.std)}"
    return {tensor.name: batch}, f"{len(batch)} {settings.color} images{steps}"


def in_batches(manifest: Manifest, feed: Arrays) -> Iterator[tuple[Arrays, int | None]]:
    """Cut a feed that has more samples than the engine takes. Yield each batch, and how many of its rows are real."""
    leading = {tensor.shape[:1] for tensor in manifest.inputs}
    lengths = {array.shape[:1] for array in feed.values()}
    if len(leading) != 1 or len(lengths) != 1 or () in leading | lengths:
        yield feed, None
        return
    (axis,), (total,) = leading.pop(), lengths.pop()
    most = manifest.dims[axis].max if isinstance(axis, str) else axis
    if total <= most:
        yield feed, None
        return
    for number in range(math.ceil(total / most)):
        rows = min(most, total - number * most)
        size = manifest.dims[axis].nearest(rows) if isinstance(axis, str) else axis
        chosen: Array = number * most + np.arange(size) % rows
        yield {name: array[chosen] for name, array in feed.items()}, rows
