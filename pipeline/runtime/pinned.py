"""A pool of pinned buffers that results are downloaded into, and that return to it when the caller lets go."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

import numpy as np

from pipeline.runtime import cuda
from pipeline.runtime.manifest import Array, Shape

# Past this many results in callers' hands, further ones are copied to ordinary memory.
MOST_LENT = 8


class _Loan:
    """The base of a lent array and of all its views."""

    def __init__(self, memory: cuda.PinnedMemory, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.memory = memory
        self.__array_interface__ = {"version": 3, "data": (memory.address, False), "shape": shape, "typestr": dtype.str}


class Pool:
    """The buffers of one output."""

    def __init__(self, device: cuda.Device) -> None:
        self._device = device
        self._free: deque[cuda.PinnedMemory] = deque()
        self._made = 0

    def lend(self, shape: Shape, dtype: np.dtype[Any], size: int) -> tuple[Array, int] | None:
        """Return an array and its address, or None if all buffers are out."""
        if self._free:
            memory = self._free.pop()
            if memory.size < size:
                memory = cuda.PinnedMemory(self._device, size)
        elif self._made < MOST_LENT:
            memory = cuda.PinnedMemory(self._device, size)
            self._made += 1
        else:
            return None
        loan = _Loan(memory, shape, dtype)
        weakref.finalize(loan, self._free.append, memory).atexit = False
        return np.asarray(loan), memory.address
