"""Dynamic batching: small calls that arrive together, from threads or asyncio, run as one batch."""

from __future__ import annotations

import asyncio
import functools
import itertools
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.errors import EngineError, InputError
from pipeline.runtime import copy_threads, device_arrays, rows
from pipeline.runtime.call_queue import CallQueue, QueuedCall
from pipeline.runtime.engine import Engine, pinned_zeros
from pipeline.runtime.manifest import Array, Arrays, Shape
from pipeline.runtime.padding import Lengths
from pipeline.runtime.signature import Signature


class Batcher:
    """Call it like the engine, with NumPy arrays, or await `call_async`.

    A call waits for others at most `max_delay_ms`, and only while others are calling. With `max_queue` calls waiting,
    the next raises `QueueFull`. Batches are filled up to one of the engine's `opt` batch sizes, or its `max`.
    """

    def __init__(self, engine: Engine, *, max_delay_ms: float = 1.0, max_queue: int = 1024) -> None:
        manifest = engine.manifest
        if obstacle := rows.obstacle(manifest):
            raise EngineError(f"Calls to engine '{manifest.name}' cannot be batched: {obstacle}.")
        if not 0 <= max_delay_ms < math.inf or max_queue < 1:
            raise InputError(f"`max_delay_ms` is {max_delay_ms} and `max_queue` {max_queue}. Give at least 0 and 1.")
        self._engine, self._signature = engine, Signature(manifest)
        self._check_shapes = functools.lru_cache(self._signature.check_shapes)
        self._axes = {t.name: rows.position(manifest, t) for t in manifest.inputs}
        self._output_axes = {t.name: rows.position(manifest, t) for t in manifest.outputs}
        self._own = threading.local()  # each worker's pinned memory, by input
        sizes = manifest.dims[str(manifest.findings.independent_axis)].buckets
        self._queue = CallQueue(self._run, sizes, max_delay_ms / 1e3, max_queue)

    def __call__(self, feed: Mapping[str, Any]) -> Arrays:
        call, lengths = self._checked(feed)
        return self._own_copy(self._queue.run(call), lengths)

    async def call_async(self, feed: Mapping[str, Any]) -> Arrays:
        """The same, without blocking the event loop. Leave the arrays as they are until it returns."""
        call, lengths = self._checked(feed)
        return self._own_copy(await asyncio.wrap_future(self._queue.submit(call)), lengths)

    def close(self) -> None:
        """Finish the calls that are waiting, and refuse new ones. The engine stays open."""
        self._queue.close()

    def __enter__(self) -> Batcher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, feed: Mapping[str, Any]) -> tuple[QueuedCall, Lengths]:
        """This runs on the caller's thread, so a bad input never reaches a batch."""
        feed = self._signature.inputs(feed)
        if any(map(device_arrays.kind_of, feed.values())):
            raise InputError("A Batcher takes arrays on the host. Pass those on the GPU to the engine itself.")
        arrays, padding = self._signature.host_arrays(feed), self._engine.padding
        self._check_shapes(tuple(array.shape for array in arrays.values()))
        lengths = padding.lengths(arrays) if padding else {}
        if padding and lengths:
            arrays = padding.pad(arrays, lengths)
        # An input with no batch axis holds for a whole batch, so the calls must agree on its values.
        kind = tuple(
            (array.shape, array.tobytes()) if (axis := self._axes[name]) is None else _with_rows(array.shape, axis, 0)
            for name, array in arrays.items()
        )
        return QueuedCall(arrays, rows.count(self._engine.manifest, arrays), kind), lengths

    def _run(self, calls: Sequence[QueuedCall], size: int) -> list[tuple[Arrays, bool]]:
        """Return each call's results, and whether they are views of a whole batch's."""
        if len(calls) == 1:
            return [(self._engine(calls[0].feed), False)]
        spans = list(itertools.pairwise(itertools.accumulate((call.rows for call in calls), initial=0)))
        feed = dict(calls[0].feed)
        for name, axis in self._axes.items():
            if axis is not None:
                feed[name] = self._buffer(name, _with_rows(feed[name].shape, axis, size))
                places = [rows.between(feed[name], axis, *span) for span in spans]
                copy_threads.copy_each(places, [call.feed[name] for call in calls], self._engine.device)
        outputs = self._engine(feed)
        return [
            ({name: rows.between(outputs[name], axis, *span) for name, axis in self._output_axes.items()}, True)
            for span in spans
        ]

    def _buffer(self, name: str, shape: Shape) -> Array:
        """The rows that only fill a batch hold zeros or earlier inputs, which no other row's result depends on."""
        held, size = vars(self._own), math.prod(shape)
        if name not in held or held[name].size < size:
            held[name] = pinned_zeros(self._engine.device, (size,), self._signature.dtypes[name])
        return np.reshape(held[name][:size], shape)

    def _own_copy(self, result: tuple[Arrays, bool], lengths: Lengths) -> Arrays:
        """A view would keep the other callers' results alive, and within reach."""
        outputs, shared = result
        outputs = self._engine.padding.cut(outputs, lengths) if self._engine.padding else outputs
        return {name: array.copy() for name, array in outputs.items()} if shared else outputs


def _with_rows(shape: Shape, axis: int, count: int) -> Shape:
    return (*shape[:axis], count, *shape[axis + 1 :])
