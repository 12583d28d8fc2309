"""Keep several batches in flight, so that one uploads and another downloads while a third computes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.runtime import cuda, nvtx
from pipeline.runtime.calls import Calls
from pipeline.runtime.manifest import Arrays
from pipeline.runtime.slot import Binding
from pipeline.runtime.staging import Staging

DEPTH = 3


class Lane:
    """The stream and buffers of one batch in flight.

    A graph's addresses are fixed, so the batch waits in buffers of its own. Moving it from there takes microseconds.
    """

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        device = calls.program.device
        self._stream = cuda.Stream(device)
        self._staging = Staging(device, calls.pools)
        self._uploaded, self._computed = cuda.Event(device), cuda.Event(device)
        self._twins: dict[str, Binding] = {}
        self._reads_caller = False

    def _twin(self, binding: Binding) -> Binding:
        twin = self._twins.get(binding.name) or self._twins.setdefault(
            binding.name, Binding(binding.name, binding.dtype)
        )
        if twin.memory is None or twin.shape != binding.shape:
            twin.reshape(binding.shape)
            twin.reserve(self._calls.program, twin.size)
        return twin

    def submit(self, feed: Mapping[str, Any]) -> None:
        slot, arrays = self._calls.prepare(feed)
        own, compute = self._stream.address, self._calls.program.begin()
        with nvtx.span("upload"):
            direct = [self._staging.upload(arrays[b.name], self._twin(b), own) for b in slot.uploads]
            self._reads_caller = any(direct)
            self._uploaded.record(own)
        with nvtx.span("compute"):
            self._uploaded.hold(compute)
            for binding in slot.uploads:
                cuda.copy(binding.address, self._twins[binding.name].address, binding.size, compute)
            self._calls.slots.run(slot)
            outputs = [self._twin(binding) for binding in slot.outputs]
            for twin, binding in zip(outputs, slot.outputs, strict=True):
                cuda.copy(twin.address, binding.address, binding.size, compute)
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
