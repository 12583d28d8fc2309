"""Turn image files into batches. Calibration and validation both see what comes out of here."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pipeline.config.model import Images
from pipeline.errors import PipelineError
from pipeline.files import refuse_lfs_pointer
from pipeline.runtime.manifest import Array

_BATCH = 32
_MOST_SCALED = 2**24  # pixels


def batches(files: list[Path], settings: Images) -> Iterator[Array]:
    """Yield the images in order. Neighbours of one size share a batch."""
    batch: list[Array] = []
    for file in files:
        image = load(file, settings)
        if batch and (len(batch) == _BATCH or batch[0].shape != image.shape):
            yield np.stack(batch)
            batch = []
        batch.append(image)
    if batch:
        yield np.stack(batch)


def opened(source: Path | bytes, mode: str) -> Image.Image:
    """Return an image upright, in one of Pillow's modes."""
    file = "It" if isinstance(source, bytes) else source
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as stored:
            # Pillow would cut deep colour to 8 bits without a word. Only its decoder's arguments show the depth.
            is_deep = stored.mode in ("I", "F") or re.search(r"I;16|;16[BLN]", f"{stored.mode} {stored.tile}")
            ImageOps.exif_transpose(stored, in_place=True)
            image = stored.convert("RGBA" if stored.has_transparency_data else mode)
    except Exception as error:  # each decoder raises its own kinds, even SyntaxError
        if isinstance(source, Path) and source.is_file():
            refuse_lfs_pointer(source)
        raise PipelineError(f"{file} cannot be read as an image ({error}). Replace or remove it.") from None
    if is_deep:
        raise PipelineError(f"{file} has more than 8 bits a channel. Load such images in a `data` function.")
    return _on_white(image, file).convert(mode) if image.mode == "RGBA" else image


def _on_white(image: Image.Image, file: Path | str) -> Image.Image:
    """Show what is transparent as white. The colour that is stored there means nothing, and is often black."""
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if shown.convert("L").getextrema() == (255, 255) and len(set(image.getchannel("A").getextrema())) > 1:
        raise PipelineError(f"{file} is white on a transparent background, which counts as white. Give it another.")
    return shown


def load(file: Path | bytes, settings: Images) -> Array:
    return prepared(opened(file, settings.mode), settings)


def prepared(image: Image.Image, settings: Images) -> Array:
    pixels = np.atleast_3d(np.asarray(_resize(image, settings)))[..., :: -1 if settings.color == "bgr" else 1]
    pixels = pixels.transpose(2, 0, 1)
    if settings.scale:
        pixels = np.stack([table.take(plane) for table, plane in zip(levels(settings), pixels, strict=True)])
    return pixels if settings.layout == "nchw" else pixels.transpose(1, 2, 0)


def levels(settings: Images) -> Array:
    """Return the input's value for each channel and each of a pixel's 256 levels."""
    values = (np.arange(256)[:, None] * (settings.scale or 1) - np.array(settings.mean)) / np.array(settings.std)
    return np.broadcast_to(values, (256, len(settings.mode))).T.astype(settings.dtype)


def _resize(image: Image.Image, settings: Images) -> Image.Image:
    size = settings.size[1], settings.size[0]
    if settings.sampling == "opencv":
        gain, offset = placement(image.size, settings)
        width, height = np.maximum(np.round(image.size * gain), 1).astype(int).tolist()
        scaled = Image.fromarray(_as_opencv_resizes(np.asarray(image), height, width))
        canvas = Image.new(
            image.mode, scaled.size if settings.resize == "fit" else size, (settings.pad,) * len(image.getbands())
        )
        canvas.paste(scaled, (int(offset[0]), int(offset[1])))
        return canvas
    method = Image.Resampling[settings.sampling.upper()]
    if settings.shorter_side:
        gain, offset = placement(image.size, settings)
        if (scaled_size := np.round(image.size * gain).astype(int)).prod() > _MOST_SCALED:  # a very narrow strip
            return image.resize(size, method, box=(*(-offset / gain), *((size - offset) / gain)))
        return _across_first(image, tuple(scaled_size), method).crop((*-offset, *(size - offset)))
    if settings.resize == "crop":
        return ImageOps.fit(image, size, method, bleed=(1 - settings.crop_fraction) / 2)
    if settings.resize == "letterbox":
        return ImageOps.pad(image, size, method, color=(settings.pad,) * len(image.getbands()))
    if settings.resize == "fit":
        return ImageOps.contain(image, size, method)
    return _across_first(image, size, method)


def _across_first(image: Image.Image, size: tuple[int, int], method: Image.Resampling) -> Image.Image:
    """As torchvision does. From release 13 on, Pillow may take the other order, which rounds differently."""
    return image.resize((size[0], image.height), method).resize(size, method)


def _as_opencv_resizes(pixels: Array, height: int, width: int) -> Array:
    """Bilinear between two neighbours, in OpenCV's fixed point. Pillow would average all the pixels under each one."""

    def neighbours(axis: int, wanted: int) -> tuple[Array, Array, Array]:
        own = pixels.shape[axis]
        places = ((np.arange(wanted) + 0.5) * (own / wanted) - 0.5).astype(np.float32)
        before = np.floor(places).astype(int)
        share = np.round((places - before) * 2048).astype(np.int32).reshape(-1, *[1] * (pixels.ndim - axis - 1))
        return before.clip(0, own - 1), (before + 1).clip(0, own - 1), share

    (top, bottom, down), (left, right, across) = neighbours(0, height), neighbours(1, width)
    upper, lower = (rows[:, left] * (2048 - across) + rows[:, right] * across for rows in (pixels[top], pixels[bottom]))
    return np.asarray(((((2048 - down) * (upper >> 4)) >> 16) + ((down * (lower >> 4)) >> 16) + 2) >> 2, np.uint8)


def placement(size: tuple[int, int] | Array, settings: Images) -> tuple[Array, Array]:
    """Return the gain and the offset, each as x and y, that take an image's pixels to those of the input.

    `size` is a width and a height, or has a row of them for each image.
    """
    own, wanted = np.array(size), np.array(settings.size[::-1])
    gain = wanted / own
    if settings.shorter_side:
        scaled = settings.shorter_side * own // own.min(axis=-1, keepdims=True)
        return scaled / own, -(np.floor if settings.margin == "down" else np.round)((scaled - wanted) / 2)
    if settings.resize == "crop":
        gain = np.broadcast_to(gain.max(axis=-1, keepdims=True) / settings.crop_fraction, own.shape)
    elif settings.resize != "stretch":
        gain = np.maximum(np.round(own * gain.min(axis=-1, keepdims=True)), 1) / own
    margin = (wanted - own * gain).round(9) / 2
    if settings.resize == "fit" or (settings.resize == "crop" and settings.sampling != "opencv"):
        return gain, margin * (settings.resize == "crop")
    return gain, np.round(margin - 0.1 * (settings.sampling == "opencv"))  # Ultralytics rounds a half down
