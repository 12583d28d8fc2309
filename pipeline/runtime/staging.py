"""Move NumPy arrays to and from the GPU through pinned buffers that are reused."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.runtime import copy_threads, cuda
from pipeline.runtime.execution_context import Binding
from pipeline.runtime.manifest import Array, Arrays
from pipeline.runtime.pinned import Pool

# Below this a copy costs less than the ways of avoiding it.
_SMALL_BYTES = 1 << 17


class Staging:
    """One pinned buffer per tensor. A buffer may be used again once its stream has finished the last copy."""

    def __init__(self, device: cuda.Device, pools: Mapping[str, Pool]) -> None:
        self._device = device
        self._pools = pools
        self._buffers: dict[str, tuple[cuda.PinnedMemory, Array]] = {}
        self._results: list[tuple[str, Array, bool]] = []

    def _buffer(self, binding: Binding) -> tuple[cuda.PinnedMemory, Array]:
        held = self._buffers.get(binding.name)
        if held is None or held[1].shape != binding.shape:
            memory = held[0] if held and held[0].size >= binding.size else cuda.PinnedMemory(self._device, binding.size)
            held = self._buffers[binding.name] = memory, memory.view(binding.shape, binding.dtype)
        return held

    def upload(self, array: Array, binding: Binding, stream: int) -> bool:
        """Queue an upload. Return whether it reads the caller's own memory, which must then stay as it is."""
        is_ready = binding.size > _SMALL_BYTES and array.flags.c_contiguous and array.dtype == binding.dtype
        if is_ready and cuda.is_pinned(address := array.ctypes.data):
            cuda.copy(binding.address, address, binding.size, stream)
            return True
        memory, view = self._buffer(binding)
        if array.dtype != binding.dtype and _narrow_with_torch(array, view):
            cuda.copy(binding.address, memory.address, binding.size, stream)
        elif (
            binding.size < 2 * copy_threads.PIECE_BYTES or copy_threads.THREADS == 1 or stream == cuda.PER_THREAD_STREAM
        ):
            np.copyto(view, array)
            cuda.copy(binding.address, memory.address, binding.size, stream)
        else:
            _upload_in_pieces(array, view, binding.address, memory.address, stream, self._device)
        return False

    def download(self, bindings: Sequence[Binding], stream: int) -> None:
        """Queue the download of the outputs. `results` gives them once the stream has finished."""
        self._results = []
        for binding in bindings:
            size = binding.size
            loan = self._pools[binding.name].lend(binding.shape, binding.dtype, size) if size > _SMALL_BYTES else None
            if loan:
                array, address = loan
            else:
                memory, array = self._buffer(binding)
                address = memory.address
            cuda.copy(address, binding.address, size, stream)
            self._results.append((binding.name, array, bool(loan)))

    def results(self) -> Arrays:
        results, self._results = self._results, []
        return {name: array if lent else array.copy() for name, array, lent in results}


def _narrow_with_torch(array: Array, view: Array) -> bool:
    """NumPy rounds to fp16 one value at a time. PyTorch, if the caller has it loaded, uses the CPU's instruction."""
    torch = sys.modules.get("torch")
    is_plain = array.flags.c_contiguous and array.flags.writeable and array.dtype.isnative
    if torch is None or view.nbytes <= _SMALL_BYTES or not is_plain:
        return False
    torch.from_numpy(view).copy_(torch.from_numpy(array))
    return True


def _upload_in_pieces(array: Array, view: Array, target: int, source: int, stream: int, device: cuda.Device) -> None:
    """Give each thread one piece to copy and upload, so that the first uploads overlap the last copies."""
    if array.flags.c_contiguous:
        array, view = array.reshape(-1), view.reshape(-1)
    while len(array) == 1:
        array, view = array[0], view[0]
    count, row = min(len(array), view.nbytes // copy_threads.PIECE_BYTES, copy_threads.THREADS), view.strides[0]

    def send(piece: int) -> None:
        first, last = len(array) * piece // count, len(array) * (piece + 1) // count
        np.copyto(view[first:last], array[first:last])
        cuda.copy(target + first * row, source + first * row, (last - first) * row, stream)

    copy_threads.share(send, count, device)
