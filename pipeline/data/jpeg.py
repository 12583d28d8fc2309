"""Tell from a JPEG's header whether the GPU's decoder would read it as Pillow does. Pillow takes ten times as long."""

from __future__ import annotations

import io
import struct
from typing import Any, NamedTuple

from PIL import ExifTags, Image

_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_SCAN, _EXIF_OR_XMP, _ADOBE = 0xDA, 0xE1, 0xEE
# By EXIF orientation: whether the stored x and y run backwards, and whether they are swapped.
_TURNS = {2: (1, 0, 0), 3: (1, 1, 0), 4: (0, 1, 0), 5: (0, 0, 1), 6: (0, 1, 1), 7: (1, 1, 1), 8: (1, 0, 1)}


class Header(NamedTuple):
    pixels: int
    orientation: int = 1


def header(content: bytes) -> Header | None:
    """Return that of a whole 8-bit JPEG in YCbCr or grey, and None for any other file."""
    if not (content.startswith(b"\xff\xd8\xff") and content.endswith(b"\xff\xd9")):
        return None
    place, pixels, may_be_turned = 2, 0, False
    try:
        while (segment := struct.unpack_from(">BBH", content, place))[:2] != (0xFF, _SCAN):
            start, marker, length = segment
            if start != 0xFF or (marker == _ADOBE and content[place + 15] != 1):
                return None
            if marker in _FRAMES:
                bits, height, width, channels, first = struct.unpack_from(">BHHBB", content, place + 4)
                pixels = width * height * (bits == 8 and channels in (1, 3) and first != ord("R"))
            may_be_turned |= marker == _EXIF_OR_XMP
            place += 2 + length
        if not 0 < pixels <= (Image.MAX_IMAGE_PIXELS or pixels):
            return None
        if not may_be_turned:
            return Header(pixels)
        with Image.open(io.BytesIO(content)) as image:
            return Header(pixels, int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    except Exception:  # Pillow then says what is wrong with it
        return None


def upright(array: dict[str, Any], orientation: int) -> tuple[int, ...]:
    """Return the address of an image's top left pixel, its width and height, and the steps to the right and down."""
    (height, width, _), (address, _) = array["shape"], array["data"]
    down, right = (array.get("strides") or (3 * width, 3))[:2]
    flips_x, flips_y, swaps = _TURNS.get(orientation, (0, 0, 0))
    address += flips_x * (width - 1) * right + flips_y * (height - 1) * down
    right, down = -right if flips_x else right, -down if flips_y else down
    return (address, height, width, down, right) if swaps else (address, width, height, right, down)
