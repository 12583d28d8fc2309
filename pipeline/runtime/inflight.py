"""Keep several batches in flight, so that one uploads and another downloads while a third computes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.runtime import cuda, nvtx
from pipeline.runtime.execution_context import Binding
from pipeline.runtime.executor import Executor
from pipeline.runtime.manifest import Arrays
from pipeline.runtime.staging import Staging

DEPTH = 3


class InflightRequest:
    """The stream and buffers of one batch in flight.

    A graph's addresses are fixed, so the batch waits in buffers of its own. Moving it from there takes microseconds.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        device = executor.loaded.device
        self._stream = cuda.Stream(device)
        self._staging = Staging(device, executor.pools)
        self._uploaded, self._computed = cuda.Event(device), cuda.Event(device)
        self._buffers: dict[str, Binding] = {}
        self._reads_caller = False

    def _buffer(self, binding: Binding) -> Binding:
        buffer = self._buffers.get(binding.name) or self._buffers.setdefault(
            binding.name, Binding(binding.name, binding.dtype)
        )
        if buffer.memory is None or buffer.shape != binding.shape:
            buffer.reshape(binding.shape)
            buffer.reserve(self._executor.loaded, buffer.size)
        return buffer

    def submit(self, feed: Mapping[str, Any]) -> None:
        context, arrays = self._executor.prepare(feed)
        own, compute = self._stream.address, self._executor.loaded.begin()
        with nvtx.span("upload"):
            direct = [self._staging.upload(arrays[b.name], self._buffer(b), own) for b in context.uploads]
            self._reads_caller = any(direct)
            self._uploaded.record(own)
        with nvtx.span("compute"):
            self._uploaded.hold(compute)
            for binding in context.uploads:
                cuda.copy(binding.address, self._buffers[binding.name].address, binding.size, compute)
            self._executor.contexts.run(context)
            outputs = [self._buffer(binding) for binding in context.outputs]
            for buffer, binding in zip(outputs, context.outputs, strict=True):
                cuda.copy(buffer.address, binding.address, binding.size, compute)
            self._computed.record(compute)
        with nvtx.span("download"):
            self._computed.hold(own)
            self._staging.download(outputs, own)

    def release_feed(self) -> None:
        """Return once the caller may fill the batch's arrays again."""
        if self._reads_caller:
            self._uploaded.synchronize()

    def collect(self) -> Arrays:
        self._stream.synchronize()
        return self._staging.results()
