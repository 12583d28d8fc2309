"""A detector's boxes for `infer`: in the pixels of the image file, and drawn on it."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from pipeline.config.model import Images
from pipeline.data import images
from pipeline.detection import final_boxes
from pipeline.errors import SettingsError
from pipeline.files import write_bytes
from pipeline.runtime.manifest import Array, Arrays, Manifest


class Detection(TypedDict):
    box: list[float]  # x1, y1, x2, y2
    score: float
    label: int


def check_drawing(manifest: Manifest, inputs: Sequence[Path], target: Path) -> None:
    is_final = manifest.postprocessing or [t.shape[-1:] for t in manifest.outputs] == [(6,)]
    if not is_final:
        raise SettingsError("--draw needs an engine that ends in NMS. Add `postprocess: {nms: {}}` to it.")
    formats = Image.registered_extensions()
    if len(inputs) != 1 or inputs[0].suffix.lower() not in formats:
        raise SettingsError("--draw needs one image under --input.")
    if formats.get(target.suffix.lower()) not in ("JPEG", "PNG") or target.resolve() == inputs[0].resolve():
        raise SettingsError("--draw takes the name of a .jpg or .png file, other than the input.")


def in_image(corners: Array, sizes: Any, settings: Images) -> Array:
    """Take boxes from the pixels of the engine's input to those of an image. `sizes` is its width and height, or has
    those for each box."""
    sizes = np.reshape(sizes, (-1, 1, 2))
    gain, offset = images.placement(sizes, settings)
    return np.asarray(np.clip((corners.reshape(-1, 2, 2) - offset) / gain, 0, sizes)).reshape(-1, 4)


def in_images(outputs: Arrays, sizes: Sequence[Any], settings: Images) -> list[list[Detection]]:
    counts = list(map(len, tables := list(final_boxes.images(outputs, None))))
    corners = in_image((rows := np.concatenate(tables))[:, :4], np.repeat(sizes, counts, axis=0), settings)
    columns = corners.round(1).tolist(), rows[:, 4].round(4).tolist(), rows[:, 5].astype(int).tolist()
    found = (Detection(box=box, score=score, label=label) for box, score, label in zip(*columns, strict=True))
    return [list(itertools.islice(found, count)) for count in counts]


def draw(file: Path, detections: Sequence[Detection], target: Path) -> None:
    image = images.opened(file, "RGB")
    pen, width = ImageDraw.Draw(image), max(1, round(max(image.size) / 400))
    for found in reversed(detections):
        (x1, y1, x2, y2), colour = found["box"], ImageColor.getrgb(f"hsl({found['label'] * 137 % 360},100%,60%)")
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=width)
        text = f"{found['label']}: {found['score']:.2f}"
        pen.text((x1 + width, y1), text, colour, font_size=10 * width, stroke_width=1, stroke_fill="black")
    image.save(content := io.BytesIO(), Image.registered_extensions()[target.suffix.lower()])
    write_bytes(target, content.getvalue())
