"""Run a plain TensorRT engine: route each call to host or device buffers, and overlap the batches of a stream."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.runtime import compatibility, device_arrays, inflight, introspect, plugins, profiling, refit
from pipeline.runtime.executor import Executor
from pipeline.runtime.inflight import InflightRequest
from pipeline.runtime.loaded_engine import LoadedEngine
from pipeline.runtime.manifest import Arrays, Manifest
from pipeline.runtime.signature import closed

_HOST_ONLY = {None}


def deserialize(
    folder: Path, manifest: Manifest, device: int, graphs: bool, cache: bool, weights: Path | None
) -> LoadedEngine:
    if not weights and manifest.options.get("strip_weights"):
        weights = folder / refit.WEIGHTS
    with ThreadPoolExecutor(2) as pool:  # hashing, starting CUDA and importing TensorRT each take a while
        reading = pool.submit(compatibility.read_engine, folder, manifest)
        starting = pool.submit(compatibility.open_device, manifest, device)
        try:
            backend = compatibility.load_backend(manifest)
        finally:
            content = introspect.without_header(reading.result())
    with (context := starting.result()):
        for file in manifest.plugins:
            plugins.load(backend, folder / file)
        return LoadedEngine(manifest, content, backend, context, graphs, cache, weights)


class NativeEngine:
    has_device_time = True

    def __init__(self, loaded: LoadedEngine, max_graphs: int) -> None:
        self.manifest, self.device = loaded.manifest, loaded.device
        if self.manifest.is_foreign and loaded.backend.profile_sharing is not None:
            max_graphs = 0  # a frequent shape takes a second context for its profile, which that engine may not allow
        self._open: Executor | None = Executor(loaded, max_graphs)
        self._signature = self._open.signature
        self._spare_requests: list[InflightRequest] = []
        self._lock = threading.Lock()
        self._release = self.device.own(self, self._open.close)

    @property
    def executor(self) -> Executor:
        if self._open is None:
            raise closed(self.manifest)
        return self._open

    def run(self, feed: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        self._signature.check_names(feed)
        kinds = set(map(device_arrays.kind_of, feed.values()))
        if not out and kinds <= _HOST_ONLY:
            with self._lock, self.device:
                return self.executor.on_host(feed)
        written = set(map(device_arrays.kind_of, (out or {}).values()))
        if None in written:
            raise InputError("`out` takes arrays on the GPU. Results on the host come in arrays of their own.")
        with self._lock, self.device.after_other_context():
            return self.executor.on_device(feed, out or {}, kinds | written)

    def map(self, feeds: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        pending: deque[InflightRequest] = deque()
        try:
            try:
                for feed in feeds:
                    self._signature.check_names(feed)
                    if set(map(device_arrays.kind_of, feed.values())) - _HOST_ONLY:
                        yield from self._collect(pending, keep=0)
                        yield self.run(feed)
                        continue
                    self._submit(feed, pending)
                    yield from self._collect(pending, keep=inflight.DEPTH - 1)
            except Exception:
                yield from self._collect(pending, keep=0)  # the batches before the bad one are not lost
                raise
            yield from self._collect(pending, keep=0)
        finally:
            deque(self._collect(pending, keep=0), maxlen=0)

    def _submit(self, feed: Mapping[str, Any], pending: deque[InflightRequest]) -> None:
        with self.device:
            with self._lock:
                request = self._spare_requests.pop() if self._spare_requests else InflightRequest(self.executor)
                try:
                    request.submit(feed)
                except BaseException:
                    request.collect()
                    raise
            pending.append(request)
            request.release_feed()

    def _collect(self, pending: deque[InflightRequest], keep: int) -> Iterator[Arrays]:
        """Yield the results of the oldest requests, until only `keep` are pending."""
        while len(pending) > keep:
            request = pending.popleft()
            with self.device:
                results = request.collect()
            if self._open and len(self._spare_requests) < inflight.DEPTH:
                self._spare_requests.append(request)
            yield results

    def device_time(self, feed: Mapping[str, Any], runs: int) -> float:
        self._signature.check_names(feed)
        with self._lock, self.device:
            return profiling.device_time(self.executor, feed, runs)

    def layer_times(self, feed: Mapping[str, Any], runs: int) -> dict[str, float]:
        self._signature.check_names(feed)
        with self._lock, self.device:
            return profiling.layer_times(self.executor, feed, runs)

    def layers(self) -> list[dict[str, str | None]]:
        with self._lock, self.device:
            return profiling.layers(self.executor.loaded)

    @property
    def graph_count(self) -> int:
        with self._lock:
            return self.executor.contexts.graph_count()

    def close(self) -> None:
        with self._lock:
            self._open = None
            self._spare_requests.clear()
            self._release()
