"""Decode JPEGs on the GPU with nvImageCodec, and resize them there into an engine's input."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import queue
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from pipeline.config.model import Images
from pipeline.data import images
from pipeline.data.folders import JPEG_DECODER
from pipeline.errors import require
from pipeline.runtime import DeviceArray, cuda
from pipeline.runtime.device_arrays import from_host
from pipeline.runtime.kernel import Kernel
from pipeline.runtime.manifest import Array, Manifest

_SAMPLINGS = ("bilinear", "bicubic", "opencv")
_C_TYPES = {"uint8": "unsigned char", "float16": "unsigned short", "float32": "float"}  # values are only copied
_THREADS = 256
_HEADER_BYTES = 1 << 17
# A JPEG of YCbCr or grey has one of the first two markers, and no marker of Adobe's that says otherwise.
_USUAL, _OTHER_COLOURS = re.compile(rb"\xff\xd8\xff[\xe0\xe1]"), re.compile(rb"\xff\xee\x00\x0eAdobe.{6}[^\x01]", re.S)
# By EXIF orientation: whether the stored x and y run backwards, and whether they are swapped.
_TURNS = {2: (1, 0, 0), 3: (1, 1, 0), 4: (0, 1, 0), 5: (0, 0, 1), 6: (0, 1, 1), 7: (1, 1, 1), 8: (1, 0, 1)}


@functools.cache
def is_installed() -> bool:
    return any(metadata.distributions(name=JPEG_DECODER))


def fits(manifest: Manifest) -> bool:
    """Whether the kernel can make this engine's input."""
    if not manifest.preprocessing or manifest.hosted or len(manifest.inputs) > 1:
        return False
    settings, tensor = Images.model_validate(manifest.preprocessing), manifest.inputs[0]
    has_one_size = settings.resize != "fit" and all(isinstance(size, int) for size in tensor.shape[1:])
    return has_one_size and settings.color != "gray" and settings.sampling in _SAMPLINGS and tensor.dtype in _C_TYPES


class _Lane:
    """What one batch needs while it is on its way."""

    def __init__(self, device: cuda.Device, manifest: Manifest) -> None:
        library, tensor = require("nvidia.nvimgcodec", extra="images"), manifest.inputs[0]
        most = manifest.range(tensor.shape[0]).max
        with device:
            self.decoder = library.Decoder(device.index, options=":fancy_upsampling=1")
            self.stream, self.table = cuda.Stream(device), cuda.DeviceMemory(device, most * 9 * 8)
            self.batch = DeviceArray(device, (most, *map(int, tensor.shape[1:])), np.dtype(tensor.dtype))
            cuda.fill_with_zeros(self.batch.memory.address, self.batch.memory.size, self.stream.address)


class Decoders:
    """Prepares `count` batches at once, each on a thread of the caller's. Other files go through Pillow."""

    def __init__(self, device: cuda.Device, manifest: Manifest, cores: Executor, count: int) -> None:
        self._device, self._tensor, self._cores = device, manifest.inputs[0], cores
        self._settings, self._library = (
            Images.model_validate(manifest.preprocessing),
            require("nvidia.nvimgcodec", "images"),
        )
        self._as_stored = self._library.DecodeParams(apply_exif_orientation=False)
        source = Path(__file__).with_name("resize.cu").read_text(encoding="utf-8")
        lanes = [cores.submit(_Lane, device, manifest) for _ in range(count)]
        self._kernel = Kernel(device, f"typedef {_C_TYPES[self._tensor.dtype]} Value;\n{source}", "resize")
        self._levels = from_host(images.levels(self._settings).astype(self._tensor.dtype), device)
        self.has_decoded = False
        self._free: queue.LifoQueue[_Lane] = queue.LifoQueue()
        for lane in lanes:
            self._free.put(lane.result())

    @contextlib.contextmanager
    def batch(self, files: Sequence[Path | bytes], rows: int) -> Iterator[tuple[dict[str, Any], list[Any]]]:
        """Give a feed of `rows` that starts with these images, and each one's width and height."""
        contents = [file if isinstance(file, bytes) else file.read_bytes() for file in files]
        streams = {row: own for row, content in enumerate(contents) if (own := self._code_stream(content))}
        lane = self._free.get()
        try:
            with self._device:
                sizes = self._decode(lane, streams, contents)
                others = [row for row in range(len(files)) if row not in sizes]
                for row, (pixels, size) in zip(
                    others, self._cores.map(self._on_host, [files[n] for n in others]), strict=True
                ):
                    sizes[row] = size
                    cuda.copy(
                        lane.batch.rows(row, 1).memory.address, pixels.ctypes.data, pixels.nbytes, lane.stream.address
                    )
                    lane.stream.synchronize()
            yield {self._tensor.name: lane.batch.rows(0, rows)}, [sizes[row] for row in range(len(files))]
        finally:
            self._free.put(lane)

    def _code_stream(self, content: bytes) -> Any:
        """Return None for a file on which the two decoders could differ, such as one that is cut short."""
        if not (_USUAL.match(content) and content.endswith(b"\xff\xd9")) or _OTHER_COLOURS.search(
            content, 0, _HEADER_BYTES
        ):
            return None
        try:
            stream = self._library.CodeStream(content)
            is_plain = stream.num_channels in (1, 3) and stream.dtype == np.uint8
            return stream if is_plain and stream.width * stream.height <= (Image.MAX_IMAGE_PIXELS or np.inf) else None
        except RuntimeError:
            return None

    def _on_host(self, file: Path | bytes) -> tuple[Array, tuple[int, int]]:
        image = images.opened(file, "RGB")
        return np.ascontiguousarray(images.prepared(image, self._settings), self._tensor.dtype), image.size

    def _decode(self, lane: _Lane, streams: dict[int, Any], contents: Sequence[bytes]) -> dict[int, tuple[int, int]]:
        if not streams:
            return {}
        settings, stream, table = self._settings, lane.stream.address, np.zeros((len(contents), 9))
        decoded = lane.decoder.decode(list(streams.values()), params=self._as_stored, cuda_stream=stream)
        done = [row for row, image in zip(streams, decoded, strict=True) if image is not None]
        for row, image in zip(streams, decoded, strict=True):
            if image is not None:
                table[row, :5] = upright(image.__cuda_array_interface__, _orientation(contents[row]))
        table[done, 5:7], table[done, 7:] = images.placement(table[done, 1:3], settings)
        cuda.copy(lane.table.address, table.ctypes.data, table.nbytes, stream)
        addresses = [memory.address for memory in (lane.table, self._levels.memory, lane.batch.memory)]
        grid = math.ceil(math.prod(settings.size) / _THREADS), len(contents)
        self._kernel.launch(grid, _THREADS, stream, addresses, kernel_numbers(settings))
        lane.stream.synchronize()
        self.has_decoded |= bool(done)
        return {row: (int(table[row, 1]), int(table[row, 2])) for row in done}


def kernel_numbers(settings: Images) -> list[int]:
    is_bgr, is_planar = settings.color == "bgr", settings.layout == "nchw"
    return [*settings.size[::-1], _SAMPLINGS.index(settings.sampling), settings.pad, int(is_bgr), int(is_planar)]


def _orientation(content: bytes) -> int:
    if content.find(b"Exif\0", 0, _HEADER_BYTES) < 0 and content.find(b"tiff:Orientation", 0, _HEADER_BYTES) < 0:
        return 1
    with Image.open(io.BytesIO(content)) as image:
        return image.getexif().get(ExifTags.Base.Orientation, 1)  # type: ignore[no-any-return]


def upright(array: dict[str, Any], orientation: int) -> tuple[int, ...]:
    """Return the address of the top left pixel, the width, the height, and the steps to the right and down."""
    (height, width, _), (address, _) = array["shape"], array["data"]
    down, right = (array.get("strides") or (3 * width, 3))[:2]
    flips_x, flips_y, swaps = _TURNS.get(orientation, (0, 0, 0))
    address += flips_x * (width - 1) * right + flips_y * (height - 1) * down
    right, down = -right if flips_x else right, -down if flips_y else down
    return (address, height, width, down, right) if swaps else (address, width, height, right, down)
