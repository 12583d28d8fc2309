"""Move NumPy arrays to and from the GPU through pinned buffers that are reused."""

import numpy as np

from pipeline.runtime import cuda
from pipeline.runtime.manifest import Array
from pipeline.runtime.slot import Binding


class Staging:
    """One pinned buffer per tensor. A buffer may be used again once its stream has finished the last copy."""

    def __init__(self, device: cuda.Device) -> None:
        self._device = device
        self._buffers: dict[str, tuple[cuda.PinnedMemory, Array]] = {}

    def _buffer(self, binding: Binding) -> tuple[cuda.PinnedMemory, Array]:
        held = self._buffers.get(binding.name)
        if held is None or held[1].shape != binding.shape:
            memory = held[0] if held and held[0].size >= binding.size else cuda.PinnedMemory(self._device, binding.size)
            held = self._buffers[binding.name] = memory, memory.view(binding.shape, binding.dtype)
        return held

    def upload(self, array: Array, binding: Binding, stream: cuda.Stream) -> None:
        memory, view = self._buffer(binding)
        np.copyto(view, array)
        stream.copy(binding.address, memory.address, binding.size)

    def download(self, binding: Binding, stream: cuda.Stream) -> Array:
        """Queue a download. The array that is returned is filled once the stream has finished."""
        memory, view = self._buffer(binding)
        stream.copy(memory.address, binding.address, binding.size)
        return view
