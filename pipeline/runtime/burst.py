"""Queue many batches at once and wait for them once, so that the GPU stays busy while Python does other work."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.runtime import cuda
from pipeline.runtime.device_arrays import DeviceArray, Own
from pipeline.runtime.execution_context import Binding
from pipeline.runtime.executor import Executor
from pipeline.runtime.manifest import Array, Arrays

_CHUNK_BYTES, _ALIGNMENT = 8 << 20, 256


class Burst:
    """The pinned memory of one caller's batches. It grows to their size, and is used again."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._device = executor, executor.loaded.device
        self._own, self._done = Own(self._device, executor.loaded.stream.address), cuda.Event(self._device)
        self._chunks: list[tuple[int, Array]] = []  # each with its address
        self._chunk = self._used = 0
        self._results: list[Arrays] = []

    def _pinned(self, binding: Binding) -> tuple[int, Array]:
        while self._chunk < len(self._chunks) and self._used + binding.size > len(self._chunks[self._chunk][1]):
            self._chunk, self._used = self._chunk + 1, 0
        if self._chunk == len(self._chunks):
            memory = cuda.PinnedMemory(self._device, max(binding.size, _CHUNK_BYTES))
            self._chunks.append((memory.address, memory.view((memory.size,), np.dtype(np.uint8))))
        (address, chunk), first = self._chunks[self._chunk], self._used
        self._used += binding.size + -binding.size % _ALIGNMENT
        return address + first, np.ndarray(binding.shape, binding.dtype, chunk, first)

    def submit(self, feed: Mapping[str, Any]) -> None:
        """The inputs are host arrays, or `DeviceArray`s that no other library is writing."""
        executor = self._executor
        arrays = {
            t.name: own
            if isinstance(own := feed[t.name], DeviceArray) and own.dtype == t.dtype
            else executor.signature.host_array(t, own)
            for t in executor.loaded.manifest.inputs
        }
        context, stream = executor.contexts.context_for(executor.signature.call(arrays)), executor.loaded.begin()
        for binding in context.uploads:
            if isinstance(array := arrays[binding.name], DeviceArray):
                address = self._own.view(array, stream).address
            else:
                address, staged = self._pinned(binding)
                staged[...] = array
            cuda.copy(binding.address, address, binding.size, stream)
        executor.contexts.run(context)
        self._results.append({})
        for binding in context.outputs:
            address, self._results[-1][binding.name] = self._pinned(binding)
            cuda.copy(address, binding.address, binding.size, stream)

    def end(self) -> None:
        self._done.record(self._executor.loaded.stream.address)

    def collect(self) -> list[Arrays]:
        self._done.synchronize()
        results, self._results, self._chunk, self._used = self._results, [], 0, 0
        return [{name: array.copy() for name, array in outputs.items()} for outputs in results]
