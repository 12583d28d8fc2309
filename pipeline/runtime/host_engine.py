"""Stand in for an engine with a function on the CPU. Calls are checked as the engine checks them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pipeline.errors import EngineError, InputError
from pipeline.runtime import device_arrays
from pipeline.runtime.manifest import Arrays, Manifest
from pipeline.runtime.signature import Signature, closed


class HostEngine:
    graph_count, has_device_time = 0, False
    padding = device = None

    def __init__(self, manifest: Manifest, run: Callable[[Arrays], Arrays]) -> None:
        self.manifest, self._signature = manifest, Signature(manifest)
        self._run: Callable[[Arrays], Arrays] | None = run

    def run(self, feed: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> Arrays:
        if not (run := self._run):
            raise closed(self.manifest)
        feed = self._signature.inputs(feed)
        if out or any(map(device_arrays.kind_of, feed.values())):
            raise InputError('With device="cpu", pass arrays on the host, and no `out`.')
        arrays = {tensor.name: self._signature.host_array(tensor, feed[tensor.name]) for tensor in self.manifest.inputs}
        self._signature.profile(self._signature.call(arrays))
        outputs = run(arrays)
        return {tensor.name: outputs[tensor.name].astype(tensor.dtype, copy=False) for tensor in self.manifest.outputs}

    def map(self, feeds: Iterable[Mapping[str, Any]]) -> Iterator[Arrays]:
        return (self.run(feed) for feed in feeds)

    def step(self, inputs: Mapping[str, Any], state: dict[str, Any]) -> Arrays:
        outputs, names = self.run(inputs), self.manifest.state
        state.update({name: outputs[output] for name, output in names.items()})
        return {name: array for name, array in outputs.items() if name not in names.values()}

    def device_time(self, feed: Mapping[str, Any], runs: int) -> float:
        raise EngineError('With device="cpu" there is no time on a GPU. Load the engine on one.')

    def layer_times(self, feed: Mapping[str, Any], runs: int) -> dict[str, float]:
        return {}

    def layers(self) -> list[dict[str, str | None]]:
        return []

    def close(self) -> None:
        self._run = None
