"""The CUDA driver calls that the runtime makes, with errors raised and handles owned."""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from pipeline.errors import EngineError
from pipeline.runtime.manifest import Array, Shape
from pipeline.runtime.manifest import Gpu as Gpu

DEFAULT_STREAM = 1  # CU_STREAM_LEGACY
PER_THREAD_STREAM = 2
_STARTING = threading.Lock()  # cuda-bindings 13.0.0 can miss the driver if two threads make the first call at once


def check(result: tuple[Any, ...]) -> Any:
    """Return the value of a driver call, or raise its error."""
    if result[0]:
        if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise EngineError("CUDA is out of memory. Free some, or build the engine with a smaller `max` in `dims`.")
        raise EngineError(f"CUDA failed with {result[0].name}.")
    return result[1] if len(result) > 1 else None


def describe(index: int = 0) -> Gpu:
    """Describe one GPU of this machine, or say why it cannot be used."""
    try:
        with _STARTING:
            (status,) = driver.cuInit(0)
    except RuntimeError:
        raise EngineError("this machine has no NVIDIA driver") from None
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise EngineError("no NVIDIA GPU is visible (see `nvidia-smi` and CUDA_VISIBLE_DEVICES)")
    if status:
        raise EngineError(f"the NVIDIA driver does not start ({status.name}; see `nvidia-smi`)")
    count = check(driver.cuDeviceGetCount())
    if not 0 <= index < count:
        raise EngineError(f"there is no device {index}: this machine's GPUs are numbered 0 to {count - 1}")
    device = check(driver.cuDeviceGet(index))
    major, minor = (
        check(driver.cuDeviceGetAttribute(attribute, device))
        for attribute in (
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = check(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode().strip()
    return Gpu(name, f"{major}.{minor}")


def find_gpu() -> Gpu | None:
    """Return the first GPU, where there is a usable one."""
    try:
        return describe()
    except EngineError:
        return None


def count() -> int:
    return int(check(driver.cuDeviceGetCount())) if find_gpu() else 0


class Device:
    """A GPU's primary context, the one that PyTorch and CuPy use. `with` makes it current for one block."""

    def __init__(self, index: int) -> None:
        self.index = index
        # Never released: results and buffers may outlive their engine, and the context is shared anyway.
        self._context = check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(index))))

    def __enter__(self) -> None:
        check(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def adopt_thread(self) -> None:
        """Make this context current for good, on a thread of our own."""
        check(driver.cuCtxSetCurrent(self._context))

    def after_other_context(self) -> Device:
        """Wait for a context of the caller's own, as PyCUDA makes: none of its streams is ordered with ours."""
        current = int(check(driver.cuCtxGetCurrent()))
        if current and current != int(self._context) and int(check(driver.cuCtxGetDevice())) == self.index:
            check(driver.cuCtxSynchronize())
        return self

    def own(self, owner: object, release: Callable[..., object], *arguments: object) -> Callable[[], object]:
        """Call `release(*arguments)` on this GPU once `owner` is gone. Calling the result does so at once."""
        finalizer = weakref.finalize(owner, self._release, release, *arguments)
        finalizer.atexit = False
        return finalizer

    def _release(self, release: Callable[..., object], *arguments: object) -> None:
        with self:
            release(*arguments)


def free_memory() -> int:
    """Return the free bytes of the current GPU."""
    return int(check(driver.cuMemGetInfo()))


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Queue a copy between any two of device and pinned memory."""
    if size:
        check(driver.cuMemcpyAsync(target, source, size, stream))


def fill_with_zeros(address: int, size: int, stream: int) -> None:
    if size:
        check(driver.cuMemsetD8Async(address, 0, size, stream))


def copy_now(target: int, source: int, size: int) -> None:
    if size:
        check(driver.cuMemcpy(target, source, size))


def synchronize(stream: int) -> None:
    check(driver.cuStreamSynchronize(stream))


def wait_for(stream: int, earlier: int, device: Device) -> None:
    """Make one stream wait for all that is queued on another now."""
    if stream != earlier:
        event = Event(device)
        event.record(earlier)
        event.hold(stream)


def is_pinned(address: int) -> bool:
    failed, kind = driver.cuPointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
    return not failed and bool(kind == driver.CUmemorytype.CU_MEMORYTYPE_HOST)


def device_of(address: int) -> int | None:
    failed, index = driver.cuPointerGetAttribute(
        driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
    )
    return None if failed else int(index)


class Stream:
    def __init__(self, device: Device) -> None:
        self.handle = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.address = int(self.handle)
        device.own(self, driver.cuStreamDestroy, self.handle)

    def synchronize(self) -> None:
        check(driver.cuStreamSynchronize(self.handle))


class Event:
    def __init__(self, device: Device, timed: bool = False) -> None:
        flags = driver.CUevent_flags
        self.handle = check(driver.cuEventCreate(flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING))
        device.own(self, driver.cuEventDestroy, self.handle)

    def record(self, stream: int) -> None:
        check(driver.cuEventRecord(self.handle, stream))

    def hold(self, stream: int) -> None:
        """Make a stream wait until this event has happened."""
        check(driver.cuStreamWaitEvent(stream, self.handle, 0))

    def synchronize(self) -> None:
        check(driver.cuEventSynchronize(self.handle))

    def milliseconds_since(self, start: Event) -> float:
        self.synchronize()
        return float(check(driver.cuEventElapsedTime(start.handle, self.handle)))


class DeviceMemory:
    def __init__(self, device: Device, size: int) -> None:
        self.size = size
        self.address = int(check(driver.cuMemAlloc(max(size, 1))))
        self._whole: DeviceMemory | None = None
        device.own(self, driver.cuMemFree, self.address)

    def part(self, offset: int, size: int) -> DeviceMemory:
        """Return a part, which keeps the whole alive."""
        part = object.__new__(DeviceMemory)
        part.size, part.address, part._whole = size, self.address + offset, self
        return part


class PinnedMemory:
    """Page-locked host memory. It lives as long as any array that views it."""

    def __init__(self, device: Device, size: int) -> None:
        self.size = size
        self.address = int(check(driver.cuMemHostAlloc(max(size, 1), driver.CU_MEMHOSTALLOC_PORTABLE)))
        self._bytes = (ctypes.c_byte * max(size, 1)).from_address(self.address)
        device.own(self._bytes, driver.cuMemFreeHost, self.address)

    def view(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        return np.frombuffer(memoryview(self._bytes), dtype, math.prod(shape)).reshape(shape)


def pinned_zeros(device: Device, shape: Shape, dtype: np.dtype[Any]) -> Array:
    array = PinnedMemory(device, math.prod(shape) * dtype.itemsize).view(shape, dtype)
    array.fill(0)
    return array


class Graph:
    """The work that `enqueue` puts on a stream, recorded once and launched with one call."""

    def __init__(self, device: Device, stream: Stream, enqueue: Callable[[], None]) -> None:
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        check(driver.cuStreamBeginCapture(stream.handle, mode))
        try:
            enqueue()
        finally:
            ended = driver.cuStreamEndCapture(stream.handle)
        graph = check(ended)
        try:
            self._executable = check(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        device.own(self, driver.cuGraphExecDestroy, self._executable)

    def launch(self, stream: int) -> None:
        check(driver.cuGraphLaunch(self._executable, stream))
