"""Photographs that scikit-image ships, each at about its own shape."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from skimage import data


def samples() -> Iterator[dict[str, Any]]:
    scenes = {(512, 512): data.astronaut(), (704, 480): data.chelsea(), (640, 416): data.coffee()}
    for size, photo in scenes.items():
        pixels = np.asarray(Image.fromarray(photo).resize(size), np.float32) / 255
        normalised = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"pixel_values": normalised.transpose(2, 0, 1).astype(np.float32)}
