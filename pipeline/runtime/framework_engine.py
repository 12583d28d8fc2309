"""Run an engine that lives inside a framework's own program: Torch-TensorRT or TF-TRT."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from pipeline.errors import InputError, suggest
from pipeline.runtime import compatibility, device_arrays
from pipeline.runtime.manifest import FRAMEWORK_RUNNERS, Manifest
from pipeline.runtime.signature import Call, Signature, closed


class FrameworkRunner(Protocol):
    """A framework's side of the work. Arrays go in and out in the manifest's order."""

    has_device_time: bool

    def __init__(self, folder: Path, content: bytes, manifest: Manifest, device: int) -> None:
        """`content` is the engine's file, with its hash checked."""

    def accept(self, name: str, value: Any) -> Any:
        """Return an array that is on the GPU in the framework's own form."""

    def run(self, arrays: Sequence[Any], out: Mapping[str, Any]) -> list[Any]: ...

    def device_time(self, arrays: Sequence[Any], runs: int) -> float: ...

    def close(self) -> None: ...


class FrameworkEngine:
    """It checks calls as a native engine does. It has no CUDA graphs, no overlap in `map`, and no times by layer."""

    graph_count = 0
    padding = None

    def __init__(self, folder: Path, manifest: Manifest, device: int) -> None:
        content = compatibility.read_engine(folder, manifest)
        self.manifest, self.device = manifest, compatibility.open_device(manifest, device)
        self._signature = Signature(manifest)
        self._lock = threading.Lock()
        kind: type[FrameworkRunner] = importlib.import_module(
            f"{__package__}.{FRAMEWORK_RUNNERS[manifest.path]}"
        ).RUNNER
        self._runner: FrameworkRunner | None = kind(folder, content, manifest, device)
        self.has_device_time = kind.has_device_time

    def _prepare(self, feed: Mapping[str, Any]) -> tuple[FrameworkRunner, list[Any]]:
        if self._runner is None:
            raise closed(self.manifest)
        feed = self._signature.inputs(feed)
        arrays = [
            self._runner.accept(t.name, feed[t.name])
            if device_arrays.kind_of(feed[t.name])
            else self._signature.host_array(t, feed[t.name])
            for t in self.manifest.inputs
        ]
        self._signature.profile(Call(tuple(tuple(array.shape) for array in arrays)))
        return self._runner, arrays

    def run(self, feed: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        names = [tensor.name for tensor in self.manifest.outputs]
        for name, array in (out or {}).items():
            if name not in names or not device_arrays.kind_of(array):
                raise InputError(
                    f"`out` takes arrays on the GPU, by output name, and has '{name}'. {suggest(name, names)}"
                )
        with self._lock:
            runner, arrays = self._prepare(feed)
            return dict(zip(names, runner.run(arrays, out or {}), strict=True))

    def map(self, feeds: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        return (self.run(feed) for feed in feeds)

    def device_time(self, feed: Mapping[str, Any], runs: int) -> float:
        with self._lock:
            runner, arrays = self._prepare(feed)
            return runner.device_time(arrays, runs)

    def layer_times(self, feed: Mapping[str, Any], runs: int) -> dict[str, float]:
        return {}

    def layers(self) -> list[dict[str, str | None]]:
        return []

    def close(self) -> None:
        with self._lock:
            runner, self._runner = self._runner, None
            if runner:
                runner.close()
