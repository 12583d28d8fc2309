"""Arrays that are on the GPU already. No array library is imported here: each is used only if the caller has it."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import InputError
from pipeline.runtime import cuda, dlpack
from pipeline.runtime.manifest import Array, Shape


class View(NamedTuple):
    """A C-ordered array on a GPU, and whatever keeps its memory alive."""

    address: int
    shape: Shape
    dtype: str
    device: int | None
    owner: object


class DeviceArray:
    """An array on the GPU. Any library takes it, through `__cuda_array_interface__` or DLPack, once it is finished."""

    def __init__(self, device: cuda.Device, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self._device = shape, dtype, device
        self.memory = cuda.DeviceMemory(device, math.prod(shape) * dtype.itemsize)
        self.last_use: cuda.Event | None = None  # the end of an engine's work on it
        self.is_shared = False  # another library may be using its memory, on a stream that we do not know

    @property
    def address(self) -> int:
        self.is_shared = True
        return self._finished()

    def _finished(self) -> int:
        if self.last_use:
            with self._device:
                self.last_use.synchronize()
        return self.memory.address

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address, False),
            "strides": None,
        }

    def __dlpack__(self, **_: object) -> object:
        return dlpack.capsule_of(self, self._device.index)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device.index

    def rows(self, first: int, count: int) -> DeviceArray:
        """Return a part along axis 0, in the same memory. Work on the part is not ordered with work on the whole."""
        part, size = copy.copy(self), self.memory.size // self.shape[0]
        part.shape, part.memory = (count, *self.shape[1:]), self.memory.part(first * size, count * size)
        return part

    def numpy(self) -> Array:
        """Copy it to the host."""
        array = np.empty(self.shape, self.dtype)
        with self._device:
            cuda.copy_now(array.ctypes.data, self._finished(), array.nbytes)
        return array


class ArrayLibrary:
    """How one kind of GPU array is read and made. This is the kind that only the protocols are known of."""

    waits = True  # the call returns when its results are ready, as there is no stream to order them on

    def __init__(self, device: cuda.Device, own_stream: int) -> None:
        self._device, self._own_stream = device, own_stream

    def stream(self) -> int:
        """Return the stream to work on."""
        return self._own_stream

    def view(self, array: Any, stream: int, written: bool = False) -> View:
        """Describe an array, and make `stream` wait for whatever is still writing it."""
        if described := getattr(array, "__cuda_array_interface__", None):
            owner = array
            cuda.wait_for(stream, described.get("stream") or cuda.DEFAULT_STREAM, self._device)
        else:
            owner = array.__dlpack__(stream=stream or cuda.DEFAULT_STREAM)
            described = dlpack.interface(owner)
        address, shape, dtype = described["data"][0], tuple(described["shape"]), described["typestr"]
        if dtype.startswith(("bfloat", "unknown")):
            return View(address, shape, dtype, None, owner)
        dtype, strides = np.dtype(dtype), described.get("strides")
        if strides and not _is_c_ordered(shape, strides, dtype.itemsize):
            if written:
                raise InputError("An array in `out` is not contiguous. Pass a C-ordered one.")
            owner = self._gathered(address, shape, strides, dtype, stream)
            address = owner.address
        if written and described["data"][1]:
            raise InputError("An array in `out` is read-only. Pass a writable one.")
        return View(address, shape, dtype.name, cuda.device_of(address), owner)

    def _gathered(self, address: int, shape: Shape, strides: Shape, dtype: np.dtype[Any], stream: int) -> DeviceArray:
        """Put a strided array in order by way of the host, as no kernel is at hand to do it."""
        reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
        start = sum(min(reach, 0) for reach in reaches)
        span = np.empty(sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
        cuda.synchronize(stream)
        cuda.copy_now(span.ctypes.data, address + start, span.nbytes)
        ordered = np.ascontiguousarray(np.ndarray(shape, dtype, span, -start, strides))
        gathered = DeviceArray(self._device, shape, dtype)
        cuda.copy(gathered.address, ordered.ctypes.data, ordered.nbytes, stream)
        cuda.synchronize(stream)
        return gathered

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[Any, int]:
        array = DeviceArray(self._device, shape, dtype)
        return array, array.memory.address

    def queued(self, arrays: Iterable[Any], stream: int) -> None:
        """Note that work on these arrays has been put on a stream."""


class Own(ArrayLibrary):
    """DeviceArrays that no other library has seen. Events order the work on them, so a call need not wait."""

    waits = False

    def view(self, array: Any, stream: int, written: bool = False) -> View:
        if array.last_use:
            array.last_use.hold(stream)
        return View(array.memory.address, array.shape, array.dtype.name, array.__dlpack_device__()[1], array)

    def queued(self, arrays: Iterable[Any], stream: int) -> None:
        (done := cuda.Event(self._device)).record(stream)
        for array in arrays:
            array.last_use = done


class TorchArrays(ArrayLibrary):
    waits = False

    def stream(self) -> int:
        return int(sys.modules["torch"].cuda.current_stream(self._device.index).cuda_stream)

    def view(self, array: Any, stream: int, written: bool = False) -> View:
        if not _is_from(array, "torch", "Tensor") or (written and not array.is_contiguous()):
            return super().view(array, stream, written)
        array = array.contiguous()
        return View(array.data_ptr(), tuple(array.shape), str(array.dtype)[len("torch.") :], array.get_device(), array)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[Any, int]:
        torch = sys.modules["torch"]
        array = torch.empty(shape, dtype=getattr(torch, dtype.name), device=torch.device("cuda", self._device.index))
        return array, array.data_ptr()


class CuPy(ArrayLibrary):
    waits = False

    def stream(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(self._device.index).ptr)

    def view(self, array: Any, stream: int, written: bool = False) -> View:
        if not _is_from(array, "cupy", "ndarray") or (written and not array.flags.c_contiguous):
            return super().view(array, stream, written)
        array = array if array.flags.c_contiguous else array.copy(order="C")
        return View(array.data.ptr, array.shape, array.dtype.name, array.device.id, array)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[Any, int]:
        array = sys.modules["cupy"].empty(shape, dtype)
        return array, array.data.ptr


def kind_of(value: Any) -> type[ArrayLibrary] | None:
    """Return the kind of a GPU array, and None for anything on the host."""
    if isinstance(value, np.ndarray):
        return None
    if isinstance(value, DeviceArray) and not value.is_shared:
        return Own
    if _is_from(value, "torch", "Tensor"):
        return TorchArrays if value.is_cuda else None
    if _is_from(value, "cupy", "ndarray"):
        return CuPy
    if hasattr(value, "__cuda_array_interface__"):
        return ArrayLibrary
    return ArrayLibrary if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == dlpack.CUDA else None


def from_host(array: Array, device: cuda.Device) -> DeviceArray:
    ordered = np.asarray(array, order="C")
    with device:
        uploaded = DeviceArray(device, ordered.shape, ordered.dtype)
        cuda.copy_now(uploaded.memory.address, ordered.ctypes.data, ordered.nbytes)
        cuda.synchronize(cuda.DEFAULT_STREAM)  # a copy from pageable memory can return before it has arrived
    return uploaded


def _is_from(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_c_ordered(shape: Shape, strides: Shape, itemsize: int) -> bool:
    return 0 in shape or all(
        n == 1 or strides[axis] == math.prod(shape[axis + 1 :]) * itemsize for axis, n in enumerate(shape)
    )
