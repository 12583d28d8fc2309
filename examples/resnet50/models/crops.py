"""32 crops of the photographs that scikit-image ships, normalised as for ImageNet."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from skimage import data

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def samples() -> Iterator[dict[str, Any]]:
    crops = []
    for photo in (data.astronaut(), data.chelsea(), data.coffee(), data.rocket()):
        pixels = np.asarray(Image.fromarray(photo).resize((288, 288)))
        for top, left in ((0, 0), (0, 64), (64, 0), (64, 64)):
            crop = pixels[top : top + 224, left : left + 224]
            crops += [crop, crop[:, ::-1]]
    yield {"pixel_values": ((np.stack(crops) / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)}
