"""Run an engine: arrays in and out, by name."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import EngineError, InputError, suggest
from pipeline.files import read_json_object
from pipeline.runtime import bare, compatibility, cuda, device_arrays, lanes, plugins, profiling, refit
from pipeline.runtime.calls import Calls
from pipeline.runtime.lanes import Lane
from pipeline.runtime.manifest import FILE_NAME, Arrays, Manifest, sidecar
from pipeline.runtime.program import Program

_HOST_ONLY = {None}


def locate(path: str | Path, device: int = 0) -> tuple[Path, Manifest]:
    """Return the folder and the manifest of an engine. TensorRT describes a file that has none, on the GPU."""
    path = Path(path)
    if not path.is_file():
        if not path.exists() and path.suffix in (".trt", ".engine", ".plan"):
            raise EngineError(f"{path} does not exist. `trt-pipeline convert` or `dvc repro` builds an engine.")
        return path, Manifest.load(path)
    if sidecar(path).is_file():
        return path.parent, replace(Manifest.read(sidecar(path)), file=path.name)
    beside = path.with_name(FILE_NAME)  # which may be another program's
    if "format_version" in read_json_object(beside) or (beside.exists() and path.name in ("model.engine", FILE_NAME)):
        manifest = Manifest.load(path.parent)
        if path.name in (manifest.file, *manifest.files) or path.suffix == ".json":
            return path.parent, manifest
    return path.parent, bare.describe(path, device)


class Engine:
    """An engine on one GPU. Create it with `Engine.load`. Calls from several threads take turns."""

    def __init__(self, program: Program, max_graphs: int) -> None:
        self.manifest = program.manifest
        self._device = program.device
        self._open: Calls | None = Calls(program, max_graphs)
        self._signature = self._open.signature
        self._spare_lanes: list[Lane] = []
        self._lock = threading.Lock()
        self._release = self._device.own(self, self._open.close)

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: int = 0,
        *,
        graphs: bool = True,
        max_graphs: int = 4,
        cache: bool = True,
        weights: str | Path | None = None,
    ) -> Engine:
        """Load an engine's folder or file, after checking its hash, TensorRT version and GPU against its manifest.

        A file with no manifest is loaded unchecked.

        Every `opt` shape gets a CUDA graph. `max_graphs` bounds how many other shapes keep one. `cache` keeps the
        kernels that RTX compiles on disk. `weights` is an ONNX file to refit an engine built with `refit` from.
        """
        folder, manifest = locate(path, device)
        if weights and not manifest.options.get("refit"):
            raise EngineError(
                f"Engine '{manifest.name}' takes no other weights. Build it with `build: {{refit: true}}`."
            )
        if manifest.hosted:
            from pipeline.runtime import hosted  # which builds on this module

            return hosted.load(folder, manifest, device)
        if not weights and manifest.options.get("strip_weights"):
            weights = folder / refit.WEIGHTS
        with ThreadPoolExecutor(2) as pool:  # hashing, starting CUDA and importing TensorRT each take a while
            reading = pool.submit(compatibility.read_engine, folder, manifest)
            starting = pool.submit(compatibility.open_device, manifest, device)
            try:
                backend = compatibility.load_backend(manifest)
            finally:
                content = reading.result()
        with (context := starting.result()):
            for file in manifest.plugins:
                plugins.load(backend, folder / file)
            program = Program(manifest, content, backend, context, graphs, cache, Path(weights) if weights else None)
            return cls(program, max_graphs)

    def _closed(self) -> EngineError:
        return EngineError(f"Engine '{self.manifest.name}' is closed. Load it again.")

    @property
    def _calls(self) -> Calls:
        if self._open is None:
            raise self._closed()
        return self._open

    def __call__(self, feed: Mapping[str, Any], *, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Run one batch. The results are the caller's to keep, and are on the GPU if an input is.

        `out` names arrays on the GPU to write results into.
        """
        self._signature.check_names(feed)
        kinds = set(map(device_arrays.kind_of, feed.values()))
        if not out and kinds <= _HOST_ONLY:
            with self._lock, self._device:
                return self._calls.on_host(feed)
        written = set(map(device_arrays.kind_of, (out or {}).values()))
        if None in written:
            raise InputError("`out` takes arrays on the GPU. Results on the host come in arrays of their own.")
        with self._lock, self._device.after_other_context():
            return self._calls.on_device(feed, out or {}, kinds | written)

    def map(self, feeds: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """Yield the results of many batches in order, with their uploads, computing and downloads overlapped.

        It reads up to three batches ahead. A batch's arrays may be filled again once the next is asked for.
        """
        flying: deque[Lane] = deque()
        try:
            try:
                for feed in feeds:
                    self._signature.check_names(feed)
                    if set(map(device_arrays.kind_of, feed.values())) - _HOST_ONLY:
                        yield from self._land(flying, keep=0)
                        yield self(feed)
                        continue
                    self._submit(feed, flying)
                    yield from self._land(flying, keep=lanes.DEPTH - 1)
            except Exception:
                yield from self._land(flying, keep=0)  # the batches before the bad one are not lost
                raise
            yield from self._land(flying, keep=0)
        finally:
            deque(self._land(flying, keep=0), maxlen=0)

    def _submit(self, feed: Mapping[str, Any], flying: deque[Lane]) -> None:
        with self._device:
            with self._lock:
                lane = self._spare_lanes.pop() if self._spare_lanes else Lane(self._calls)
                try:
                    lane.submit(feed)
                except BaseException:
                    lane.collect()
                    raise
            flying.append(lane)
            lane.release_feed()

    def _land(self, flying: deque[Lane], keep: int) -> Iterator[Arrays]:
        while len(flying) > keep:
            lane = flying.popleft()
            with self._device:
                results = lane.collect()
            if self._open and len(self._spare_lanes) < lanes.DEPTH:
                self._spare_lanes.append(lane)
            yield results

    def pinned_inputs(self, **sizes: int) -> Arrays:
        """Return zeroed input arrays in pinned memory, to fill in place. The GPU reads them with no copy on the host.

        Each dynamic axis has the size given, or else its first `opt` size.
        """
        dims = self.manifest.dims
        for axis, size in sizes.items():
            if axis not in dims:
                raise InputError(f"Engine '{self.manifest.name}' has no dynamic axis '{axis}'. {suggest(axis, dims)}")
            if size not in dims[axis]:
                raise InputError(f"Axis '{axis}' is {size}; the engine takes {dims[axis]}.")
        point = {axis: sizes.get(axis, allowed.opt[0]) for axis, allowed in dims.items()}
        with self._device:
            return {
                t.name: cuda.pinned_zeros(self._device, t.at(point), np.dtype(t.dtype)) for t in self.manifest.inputs
            }

    def warm_up(self) -> None:
        """Compile and capture every `opt` shape now, and not on its first call."""
        for profile in self.manifest.profiles:
            if profile.exact:
                feed = {t.name: np.zeros(profile.shapes[t.name].opt, t.dtype) for t in self.manifest.inputs}
                for name, values in profile.values.items():
                    feed[name].flat[:] = values.opt
                self(feed)

    def device_time(self, feed: Mapping[str, Any], runs: int = 100) -> float:
        """Return the milliseconds that the GPU takes for one batch that is already there, as a mean of `runs`."""
        self._signature.check_names(feed)
        with self._lock, self._device:
            return profiling.device_time(self._calls, feed, runs)

    def layer_times(self, feed: Mapping[str, Any], runs: int = 10) -> dict[str, float]:
        """Return each layer's milliseconds, in running order. Timing them one by one adds to their sum."""
        self._signature.check_names(feed)
        with self._lock, self._device:
            return profiling.layer_times(self._calls, feed, runs)

    def layers(self) -> list[dict[str, str | None]]:
        """Return each fused layer's `name`, and its `type` and `precision` where the engine was built with details."""
        with self._lock, self._device:
            return profiling.layers(self._calls.program)

    @property
    def graph_count(self) -> int:
        """How many shapes have a CUDA graph now."""
        with self._lock:
            return self._calls.slots.graph_count()

    def close(self) -> None:
        """Free the engine's memory. Results stay valid, and closing twice is harmless."""
        with self._lock:
            self._open = None
            self._spare_lanes.clear()
            self._release()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
