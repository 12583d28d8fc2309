"""Image files as people save them."""

import numpy as np
import pytest
from PIL import Image

from pipeline.data import images
from pipeline.errors import PipelineError


def ink(folder, colour, mode="RGBA"):
    pixels = np.full((4, 4, 4), colour, np.uint8)
    pixels[..., 3] = 255 * np.eye(4)
    Image.fromarray(pixels).convert(mode).save(folder / "ink.png")
    return folder / "ink.png"


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_ink_on_a_transparent_background_is_black_on_white(tmp_path, mode):
    np.testing.assert_array_equal(images.opened(ink(tmp_path, 0, mode), "L"), 255 - 255 * np.eye(4))


def test_white_ink_that_would_vanish_is_refused(tmp_path):
    with pytest.raises(PipelineError, match="white on a transparent background"):
        images.opened(ink(tmp_path, 255), "RGB")
