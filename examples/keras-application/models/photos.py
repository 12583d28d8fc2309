"""Photographs that scikit-image ships, prepared by the application's own function."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from skimage import data, transform


def samples() -> Iterator[Any]:
    photos = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
    pixels = np.stack([transform.resize(photo, (224, 224), preserve_range=True) for photo in photos])
    yield keras.applications.resnet_v2.preprocess_input(pixels.astype(np.float32))
