"""Decode JPEGs on the GPU with nvImageCodec, and resize them there into an engine's input."""

from __future__ import annotations

import contextlib
import functools
import math
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config.model import Images
from pipeline.data import images, jpeg
from pipeline.data.folders import JPEG_DECODER
from pipeline.errors import require
from pipeline.runtime import DeviceArray, cuda
from pipeline.runtime.device_arrays import from_host
from pipeline.runtime.kernel import Kernel
from pipeline.runtime.manifest import Array, Manifest

_SAMPLINGS = ("bilinear", "bicubic", "opencv")
_C_TYPES = {"uint8": "unsigned char", "float16": "unsigned short", "float32": "float"}  # values are only copied
_THREADS = 256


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
            self.images: list[Any] = [None] * most  # the decoder's outputs, kept as allocating them is slow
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
        lane = self._free.get()
        try:
            with self._device:
                sizes = self._decode(lane, contents)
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

    def _on_host(self, file: Path | bytes) -> tuple[Array, tuple[int, int]]:
        image = images.opened(file, "RGB")
        return np.ascontiguousarray(images.prepared(image, self._settings), self._tensor.dtype), image.size

    def _decode(self, lane: _Lane, contents: Sequence[bytes]) -> dict[int, tuple[int, int]]:
        """Return the size of each image that is now in the lane's batch, by its row."""
        plain = {row: turn for row, own in enumerate(contents) if (turn := jpeg.plain_orientation(own)) is not None}
        if not plain:
            return {}
        settings, stream, table, done = self._settings, lane.stream.address, np.zeros((len(contents), 9)), []
        how = {"images": lane.images[: len(plain)], "params": self._as_stored, "cuda_stream": stream}
        lane.images[: len(plain)] = decoded = lane.decoder.decode([contents[row] for row in plain], **how)
        for (row, orientation), image in zip(plain.items(), decoded, strict=True):
            if image is not None:
                table[row, :5] = jpeg.upright(image.__cuda_array_interface__, orientation)
                done.append(row)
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
