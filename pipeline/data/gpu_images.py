"""Decode JPEGs on the GPU with nvImageCodec, and resize them there into an engine's input."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeline.config.model import Images
from pipeline.data import images, jpeg
from pipeline.data.folders import JPEG_DECODER
from pipeline.errors import require
from pipeline.runtime import DeviceArray, cuda
from pipeline.runtime.device_arrays import from_host
from pipeline.runtime.kernel import Kernel
from pipeline.runtime.manifest import Array, Manifest, Tensor

_SAMPLINGS = ("bilinear", "bicubic", "opencv")
_C_TYPES = {"uint8": "unsigned char", "float16": "unsigned short", "float32": "float"}  # values are only copied
_THREADS, _COLUMNS = 256, 9  # of the kernel, and of its table
_WINDOW, _MOST_BYTES = 128, 160 << 20  # the decoder needs many images at once, but each window is kept as input
_MOST_PIXELS = 128 << 20  # that are decoded at once

Size = tuple[int, int]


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


def _decoder(library: Any, device: cuda.Device) -> Any:
    """Half of the images go to the card's JPEG engines, if it has any, and half to its cores and the CPU's."""
    kinds = library.BackendKind
    backends = [library.Backend(kinds.HW_GPU_ONLY, 0.5), *map(library.Backend, (kinds.HYBRID_CPU_GPU, kinds.GPU_ONLY))]
    with device:
        decoder = library.Decoder(device.index, backends=backends, options=":fancy_upsampling=1")
        Image.new("RGB", (64, 64)).save(content := io.BytesIO(), "jpeg")
        decoder.decode([content.getvalue()] * 4)  # its first call loads its kernels, which takes over a second
    return decoder


class _Lane:
    """What one window of images needs while it is on its way."""

    def __init__(self, library: Any, device: cuda.Device, tensor: Tensor, rows: int) -> None:
        self.decoders = [_decoder(library, device)]
        self.images: list[Any] = [None] * rows  # the decoder's outputs, which are kept as allocating them is slow
        with device:
            self.stream, self.table = cuda.Stream(device), cuda.DeviceMemory(device, rows * _COLUMNS * 8)
            self.batch = DeviceArray(device, (rows, *map(int, tensor.shape[1:])), np.dtype(tensor.dtype))
            cuda.fill_with_zeros(self.batch.memory.address, self.batch.memory.size, self.stream.address)
            self.stream.synchronize()
        device.own(self, _release, self.images, self.decoders, self.stream)


def _release(outputs: list[Any], decoders: list[Any], stream: cuda.Stream) -> None:
    """These free their memory on the stream, so they must go before it does."""
    outputs.clear()
    decoders.clear()
    stream.synchronize()


class Decoders:
    """Prepares `count` windows of images at once, each on a thread of the caller's. Other files go through Pillow."""

    def __init__(self, device: cuda.Device, manifest: Manifest, cores: Executor, count: int) -> None:
        self._device, self._tensor, self._cores = device, manifest.inputs[0], cores
        self._settings, library = Images.model_validate(manifest.preprocessing), require("nvidia.nvimgcodec", "images")
        self._as_stored = library.DecodeParams(apply_exif_orientation=False)
        batch = manifest.batch_sizes(self._tensor.shape[0])[-1]
        fitting = _MOST_BYTES // (3 * math.prod(self._settings.size) * np.dtype(self._tensor.dtype).itemsize)
        self.window = max(1, min(_WINDOW, fitting) // batch) * batch
        rows = max(self.window + batch, manifest.range(self._tensor.shape[0]).max)  # the last batch may be padded
        lanes = [cores.submit(_Lane, library, device, self._tensor, rows) for _ in range(count)]
        source = Path(__file__).with_name("resize.cu").read_text(encoding="utf-8")
        self._kernel = Kernel(device, f"typedef {_C_TYPES[self._tensor.dtype]} Value;\n{source}", "resize")
        self._levels = from_host(images.levels(self._settings).astype(self._tensor.dtype), device)
        self.has_decoded = False
        self._free: queue.LifoQueue[_Lane] = queue.LifoQueue()
        for lane in lanes:
            self._free.put(lane.result())

    @contextlib.contextmanager
    def prepared(self, files: Sequence[Path | bytes]) -> Iterator[tuple[DeviceArray, list[Size]]]:
        """Give an array whose first rows are these images, and each one's width and height."""
        contents = [file if isinstance(file, bytes) else file.read_bytes() for file in files]
        lane, sizes = self._free.get(), dict[int, Size]()
        try:
            with self._device:
                for group in _groups({row: own for row, own in enumerate(map(jpeg.header, contents)) if own}):
                    sizes |= self._decode(lane, contents, group)
                others = [row for row in range(len(files)) if row not in sizes]
                on_host = self._cores.map(self._on_host, [files[row] for row in others])
                for row, (pixels, size) in zip(others, on_host, strict=True):
                    sizes[row], address = size, lane.batch.rows(row, 1).memory.address
                    cuda.copy(address, pixels.ctypes.data, pixels.nbytes, lane.stream.address)
                    lane.stream.synchronize()
            yield lane.batch, [sizes[row] for row in range(len(files))]
        finally:
            self._free.put(lane)

    def _on_host(self, file: Path | bytes) -> tuple[Array, Size]:
        image = images.opened(file, "RGB")
        return np.ascontiguousarray(images.prepared(image, self._settings), self._tensor.dtype), image.size

    def _decode(self, lane: _Lane, contents: Sequence[bytes], group: dict[int, jpeg.Header]) -> dict[int, Size]:
        """Return the size of each image that is now in the lane's batch, by its row."""
        settings, stream, table, done = self._settings, lane.stream.address, np.zeros((len(contents), _COLUMNS)), []
        how = {"images": lane.images[: len(group)], "params": self._as_stored, "cuda_stream": stream}
        lane.images[: len(group)] = decoded = lane.decoders[0].decode([contents[row] for row in group], **how)
        for (row, header), image in zip(group.items(), decoded, strict=True):
            if image is not None:
                table[row, :5] = jpeg.upright(image.__cuda_array_interface__, header.orientation)
                done.append(row)
        table[done, 5:7], table[done, 7:] = images.placement(table[done, 1:3], settings)
        cuda.copy(lane.table.address, table.ctypes.data, table.nbytes, stream)
        addresses = [memory.address for memory in (lane.table, self._levels.memory, lane.batch.memory)]
        grid = math.ceil(math.prod(settings.size) / _THREADS), len(contents)
        self._kernel.launch(grid, _THREADS, stream, addresses, kernel_numbers(settings))
        lane.stream.synchronize()
        self.has_decoded |= bool(done)
        return dict(zip(done, map(tuple, table[done, 1:3].astype(int).tolist()), strict=True))


def _groups(headers: dict[int, jpeg.Header]) -> Iterator[dict[int, jpeg.Header]]:
    """Yield the images for each call of the decoder. The largest go first, so that none is left to finish alone."""
    group: dict[int, jpeg.Header] = {}
    pixels = 0
    for row in sorted(headers, key=lambda row: -headers[row].pixels):
        if group and pixels + headers[row].pixels > _MOST_PIXELS:
            yield group
            group, pixels = {}, 0
        group[row], pixels = headers[row], pixels + headers[row].pixels
    if group:
        yield group


def kernel_numbers(settings: Images) -> list[int]:
    is_bgr, is_planar = settings.color == "bgr", settings.layout == "nchw"
    return [*settings.size[::-1], _SAMPLINGS.index(settings.sampling), settings.pad, int(is_bgr), int(is_planar)]
