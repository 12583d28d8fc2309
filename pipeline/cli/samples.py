"""The inputs of `infer`: from array files, from images, or random."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from pipeline.cli import trtexec
from pipeline.config.model import Images
from pipeline.config.task_kinds import ONLY_PAIRS
from pipeline.console import warn
from pipeline.data import align, arrays, feeds, folders, images, raw, synthetic
from pipeline.data.interface import BATCH
from pipeline.errors import BadSetting, SettingsError
from pipeline.files import visible_files
from pipeline.runtime.manifest import Array, Arrays, Manifest, Range, Shape, Tensor
from pipeline.runtime.signature import Signature
from pipeline.tasks import routes

_CHANNELS = (1, 3)
_IMAGE_FLAGS = ("resize", "scale", "mean", "std")


def random(manifest: Manifest, shapes: Mapping[str, Shape]) -> Arrays:
    """Seeded inputs. An axis that `shapes` leaves open has the size that it has in another input, or its tuned one."""
    tuned, generator, feed = manifest.profiles[0], np.random.default_rng(0), {}
    sizes: dict[str, int] = {}
    for known in ({name: bounds.opt for name, bounds in tuned.shapes.items()}, shapes):
        for tensor in manifest.inputs:
            pairs = zip(tensor.shape, known.get(tensor.name, ()), strict=False)
            sizes |= {axis: size for axis, size in pairs if isinstance(axis, str)}
    wanted = [t.at(sizes) if t.name in tuned.values else shapes.get(t.name, t.at(sizes)) for t in manifest.inputs]
    Signature(manifest).check_shapes(tuple(wanted))  # before any memory is taken
    for tensor, shape in zip(manifest.inputs, wanted, strict=True):
        if tensor.name in tuned.values:
            values = shapes.get(tensor.name, tuned.values[tensor.name].opt)
            feed[tensor.name] = np.array(values, tensor.dtype).reshape(-1 if tensor.shape else ())
        else:
            feed[tensor.name] = synthetic.random(generator, shape, tensor.dtype)
    return feed


def read(manifest: Manifest, options: Namespace) -> tuple[Arrays, str]:
    """Return all samples as one feed, and where they came from."""
    sized = any(size is not None for size in (options.b, options.h, options.w, options.c))
    are_images = bool(options.input) and all(path.suffix.lower() in folders.IMAGE_SUFFIXES for path in options.input)
    _refuse_idle_flags(options, are_images)
    if not options.input:
        shapes = trtexec.shapes("shapes", options.shapes, [tensor.name for tensor in manifest.inputs])
        return random(manifest, shapes | (_image_shape(manifest, options) if sized else {})), "random input"
    if are_images:
        return _from_images(manifest, options)
    if len(options.input) > 1 or options.input[0].suffix.lower() not in folders.ARRAY_SUFFIXES:
        raise SettingsError(f"--input takes one .npz or .npy file, or images ({', '.join(folders.IMAGE_SUFFIXES)}).")
    if sized or options.shapes:
        raise SettingsError(f"The arrays in {options.input[0]} have shapes of their own. Remove the sizes.")
    return _from_arrays(manifest, options.input[0]), str(options.input[0])


def of_a_task(folder: Path, manifest: Manifest, options: Namespace) -> tuple[Arrays, str] | None:
    """Return the same for samples that the model's own tokenizer or processor reads."""
    if not (options.text or (manifest.task and folders.by_kind(options.input) and not manifest.preprocessing)):
        return None
    _refuse_idle_flags(options, are_images=False)
    given = list(texts_or_files(options, manifest))
    with ThreadPoolExecutor() as cores:
        return routes.of(manifest, folder, cores).feed(given), f"{len(given)} samples"


def texts_or_files(options: Namespace, manifest: Manifest) -> Iterator[raw.Sample]:
    """Return a task's samples: the texts, those in text files, or the files of images or audio."""
    listed = ([*visible_files(path)] if path.is_dir() else [path] for path in options.input)
    kinds = {(folders.by_kind(files) or [None])[0] for files in listed}
    if None in kinds or len(kinds) + bool(options.text) > 1:
        raise SettingsError("Give one kind of sample: --text, or under --input text files, images or audio.")
    if not (options.text or kinds):
        raise SettingsError("There are no samples. Give --text, or under --input text files, images or audio.")
    if (as_pairs := manifest.task.get("name") in ONLY_PAIRS) and options.text:
        if len(options.text) < 2:
            raise SettingsError(
                "This engine takes pairs. Give --text a query or a question, and then one passage or more."
            )
        return ((options.text[0], passage) for passage in options.text[1:])
    return iter(options.text) if options.text else raw.read(options.input, as_pairs)


def refuse_changes(options: Namespace) -> None:
    """A task prepares its samples as it was validated on."""
    names = ("shapes", "b", "h", "w", "c", "bgr", *_IMAGE_FLAGS)
    if given := [f"--{name}" for name in names if getattr(options, name)]:
        raise SettingsError(f"A task prepares its samples by itself. Remove {', '.join(given)}.")


def _refuse_idle_flags(options: Namespace, are_images: bool) -> None:
    """A flag that changes nothing would let the user trust a result, or a timing, of other inputs."""
    if are_images:
        if options.shapes or options.b not in (None, len(options.input)):
            raise SettingsError("The batch is the images given, at --h by --w. Remove --shapes and --b.")
        return
    given = [f"--{name}" for name in ("scale", "mean", "std") if getattr(options, name) is not None]
    given += ["--bgr"] * options.bgr + ["--resize"] * (options.resize not in (None, "stretch"))
    if given:
        raise SettingsError(
            f"Only image files are preprocessed, and other inputs go in as they are. Remove {', '.join(given)}."
        )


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


def _is_image(tensor: Tensor) -> bool:
    return len(tensor.shape) == 4 and (tensor.shape[1] in _CHANNELS or tensor.shape[3] in _CHANNELS)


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


def preprocessing(manifest: Manifest, options: Namespace) -> Images:
    """Return how an image file becomes the input: as the manifest records it, but for what the flags say."""
    tensor = _image_input(manifest)
    if len(manifest.inputs) > 1:
        raise SettingsError(f"The engine takes more than '{tensor.name}'. Put all its inputs in an .npz.")
    shape = manifest.profiles[0].shapes[tensor.name].opt
    settings = image_settings(tensor, shape, options, options.torch_mode, manifest.preprocessing)
    if options.c not in (None, channels := 1 if settings.color == "gray" else 3):
        raise SettingsError(f"The engine takes {tensor}, with {channels} channels. Remove -c.")
    return settings.model_copy(update={"size": (options.h or settings.size[0], options.w or settings.size[1])})


def _from_images(manifest: Manifest, options: Namespace) -> tuple[Arrays, str]:
    settings, tensor = preprocessing(manifest, options), manifest.inputs[0]
    loaded = [images.load(path, settings) for path in options.input]
    if len({image.shape for image in loaded}) > 1:
        raise SettingsError("With `resize: fit`, these images have different sizes. Give one at a time.")
    batch = np.stack(loaded).astype(tensor.dtype)
    return {tensor.name: batch}, f"{len(batch)} {describe(settings)}"


def describe(settings: Images) -> str:
    if settings.dtype == "uint8":
        return f"{settings.color} images"
    return f"{settings.color} images, as (pixel * {settings.scale:.6g} - {list(settings.mean)}) / {list(settings.std)}"


def image_settings(
    tensor: Tensor,
    shape: Shape,
    options: Namespace,
    channels_first: bool = False,
    recorded: Mapping[str, Any] | None = None,
) -> Images:
    """Return how the flags turn an image file into an input of this shape."""
    first = channels_first or (shape[1] in _CHANNELS and shape[3] not in _CHANNELS)
    channels, height, width = shape[1:] if first else (shape[3], *shape[1:3])
    if channels not in _CHANNELS:
        raise SettingsError(f"The engine takes {tensor}, which is no image of 1 or 3 channels. Use an .npz.")
    raw = tensor.dtype == "uint8"
    stated = {name: getattr(options, name) for name in _IMAGE_FLAGS if getattr(options, name) is not None}
    stated |= {"color": "bgr"} if options.bgr and channels == 3 else {}
    try:
        return Images.model_validate(
            {
                "size": (height, width),
                "resize": "stretch",
                "layout": "nchw" if first else "nhwc",
                "color": "gray" if channels == 1 else "rgb",
                **({"dtype": "uint8"} if raw else {"scale": 1 / 255}),
                **(recorded or {}),
                **stated,
            }
        )
    except ValidationError as error:
        raise SettingsError(
            f"--scale, --mean, --std: {error.errors()[0]['msg'].removeprefix('Value error, ')}"
        ) from None


def in_batches(manifest: Manifest, feed: Arrays) -> Iterator[tuple[Arrays, int | None]]:
    """Cut or pad a feed's samples to batches that the engine takes. Yield each, and how many of its rows are real.

    Axis 0 holds samples only where it is called so, or where the inputs are images.
    """
    leading = {tensor.shape[:1] for tensor in manifest.inputs}
    lengths = {array.shape[:1] for array in feed.values()}
    axis, total = (
        next(iter(found))[0] if len(found) == 1 and () not in found else None for found in (leading, lengths)
    )
    is_batch = BATCH in str(axis).lower() or all(map(_is_image, manifest.inputs))
    allowed = manifest.dims[axis] if isinstance(axis, str) else Range(axis or 0, (), axis or 0)
    if axis is None or not isinstance(total, int) or not is_batch or total in allowed:
        yield feed, None
        return
    most = allowed.max
    for number in range(math.ceil(total / most)):
        rows = min(most, total - number * most)
        chosen: Array = number * most + np.arange(allowed.nearest(rows)) % rows
        yield {name: array[chosen] for name, array in feed.items()}, rows
