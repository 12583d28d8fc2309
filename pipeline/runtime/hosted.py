"""An `Engine` whose TensorRT parts live inside a framework's own program: Torch-TensorRT or TF-TRT."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from pipeline.errors import InputError, suggest
from pipeline.runtime import compatibility, cuda, device_arrays, tf_runner, torch_runner
from pipeline.runtime.engine import Engine
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.signature import Call, Signature


class Runner(Protocol):
    """Arrays go in and out in the manifest's order."""

    def accept(self, name: str, value: Any) -> Any:
        """Return an array that is on the GPU in the framework's own form."""

    def run(self, arrays: Sequence[Any], out: Mapping[str, Any]) -> list[Any]: ...

    def device_time(self, arrays: Sequence[Any], runs: int) -> float: ...

    def close(self) -> None: ...


def load(folder: Path, manifest: Manifest, device: int) -> Hosted:
    content = compatibility.read_engine(folder, manifest)
    context = compatibility.open_device(manifest, device)
    if manifest.path == "tf-trt":
        return Hosted(manifest, context, tf_runner.Runner(folder, manifest, device))
    torch_runner.library()  # before TensorRT, whose flavour it chooses
    compatibility.load_backend(manifest)
    return Hosted(manifest, context, torch_runner.Runner(content, manifest, device))


class Hosted(Engine):
    """It checks calls as any engine does. It has no CUDA graphs, no overlap in `map`, and no times by layer."""

    def __init__(self, manifest: Manifest, device: cuda.Device, runner: Runner) -> None:
        self.manifest, self._device = manifest, device
        self._signature = Signature(manifest)
        self._lock = threading.Lock()
        self._runner: Runner | None = runner

    def _prepare(self, feed: Mapping[str, Any]) -> tuple[Runner, list[Any]]:
        if self._runner is None:
            raise self._closed()
        self._signature.check_names(feed)
        arrays = [
            self._runner.accept(t.name, feed[t.name])
            if device_arrays.kind_of(feed[t.name])
            else self._signature.host_array(t, feed[t.name])
            for t in self.manifest.inputs
        ]
        self._signature.profile(Call(tuple(tuple(array.shape) for array in arrays)))
        return self._runner, arrays

    def __call__(self, feed: Mapping[str, Any], *, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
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
        return (self(feed) for feed in feeds)

    def device_time(self, feed: Mapping[str, Any], runs: int = 100) -> float:
        with self._lock:
            runner, arrays = self._prepare(feed)
            return runner.device_time(arrays, runs)

    def layer_times(self, feed: Mapping[str, Any], runs: int = 10) -> dict[str, float]:
        return {}

    def layers(self) -> list[dict[str, str | None]]:
        return []

    @property
    def graph_count(self) -> int:
        return 0

    def close(self) -> None:
        with self._lock:
            runner, self._runner = self._runner, None
            if runner:
                runner.close()
