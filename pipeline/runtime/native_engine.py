"""Run a plain TensorRT engine: route each call to host or device buffers, and overlap the batches of a stream."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.runtime import compatibility, device_arrays, inflight, introspect, plugins, profiling, refit, rows
from pipeline.runtime.burst import Burst
from pipeline.runtime.context_pool import PROMOTE_AFTER
from pipeline.runtime.executor import Executor
from pipeline.runtime.inflight import InflightRequest
from pipeline.runtime.loaded_engine import LoadedEngine
from pipeline.runtime.manifest import Arrays, Manifest
from pipeline.runtime.padding import Lengths, Padding
from pipeline.runtime.signature import closed

_HOST_ONLY = {None}
_PAUSE_SECONDS, _MOST_WAIT_SECONDS = 0.003, 1.0  # a warm-up waits for such a pause between other threads' calls
_Pending = deque[tuple[InflightRequest, Lengths]]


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

    def __init__(self, loaded: LoadedEngine, max_graphs: int, pad: bool) -> None:
        self.manifest, self.device = loaded.manifest, loaded.device
        if self.manifest.is_foreign and loaded.backend.profile_sharing is not None:
            max_graphs = 0  # a frequent shape takes a second context for its profile, which that engine may not allow
        self._open: Executor | None = Executor(loaded, max_graphs)
        self._signature = self._open.signature
        self._spare_requests: list[InflightRequest] = []
        self._spare_bursts: list[Burst] = []
        findings = self.manifest.findings
        self.padding = Padding(self.manifest, findings.padded_axes) if pad and findings.padded_axes else None
        self._steady: tuple[Lengths, int] = {}, 0  # the last call's lengths, and how many in a row have had them
        self._splits = dict(findings.split_batches)
        self._lock = threading.Lock()
        self._release = self.device.own(self, self._open.close)

    @property
    def executor(self) -> Executor:
        if self._open is None:
            raise closed(self.manifest)
        return self._open

    def run(self, feed: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        feed = self._signature.inputs(feed)
        kinds = set(map(device_arrays.kind_of, feed.values()))
        if not out and kinds <= _HOST_ONLY:
            feed, lengths = self._padded(feed)
            if self._splits and (parts := self._parts(feed)):
                return self._cut(rows.join(self.manifest, list(self.map(parts))), lengths)
            with self._lock, self.device:
                outputs = self.executor.on_host(feed)
            return self._cut(outputs, lengths)
        written = set(map(device_arrays.kind_of, (out or {}).values()))
        if None in written:
            raise InputError("`out` takes arrays on the GPU. Results on the host come in arrays of their own.")
        with self._lock, self.device.after_other_context():
            return self.executor.on_device(feed, out or {}, kinds | written)

    def _padded(self, feed: Mapping[str, Any]) -> tuple[Mapping[str, Any], Lengths]:
        """A length that comes again and again is left as it is: it soon has a context and a CUDA graph of its own."""
        if not self.padding:
            return feed, {}
        lengths, (last, count) = self.padding.lengths(feed), self._steady
        self._steady = lengths, count + 1 if lengths == last else 1
        if not lengths or self._steady[1] > PROMOTE_AFTER:
            return feed, {}
        arrays = self._signature.host_arrays(feed)
        self._signature.check_shapes(self._signature.call(arrays).shapes)
        return self.padding.pad(arrays, lengths), lengths

    def _cut(self, outputs: Arrays, lengths: Lengths) -> Arrays:
        return self.padding.cut(outputs, lengths) if self.padding else outputs

    def _parts(self, feed: Mapping[str, Any]) -> list[Arrays]:
        """Return the parts of a batch that is faster in parts, as one then uploads while another computes."""
        arrays = self._signature.host_arrays(feed)
        if not (size := self._splits.get(rows.count(self.manifest, arrays))):
            return []
        self._signature.check_shapes(self._signature.call(arrays).shapes)
        return rows.split(self.manifest, arrays, size)

    def map(self, feeds: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        pending: _Pending = deque()
        try:
            try:
                for feed in feeds:
                    feed = self._signature.inputs(feed)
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

    def _submit(self, feed: Mapping[str, Any], pending: _Pending) -> None:
        feed, lengths = self._padded(feed)
        with self.device:
            with self._lock:
                request = self._spare_requests.pop() if self._spare_requests else InflightRequest(self.executor)
                try:
                    request.submit(feed)
                except BaseException:
                    request.collect()
                    raise
            pending.append((request, lengths))
            request.release_feed()

    def _collect(self, pending: _Pending, keep: int) -> Iterator[Arrays]:
        """Yield the results of the oldest requests, until only `keep` are pending."""
        while len(pending) > keep:
            request, lengths = pending.popleft()
            with self.device:
                results = request.collect()
            if self._open and len(self._spare_requests) < inflight.DEPTH:
                self._spare_requests.append(request)
            yield self._cut(results, lengths)

    def run_all(self, feeds: Sequence[Mapping[str, Any]]) -> list[Arrays]:
        with self.device:
            with self._lock:
                burst = self._spare_bursts.pop() if self._spare_bursts else Burst(self.executor)
                try:
                    for feed in feeds:
                        burst.submit(self._signature.inputs(feed))
                except BaseException:
                    self.executor.loaded.stream.synchronize()  # before its memory is freed
                    raise
                burst.end()
            results = burst.collect()
        if self._open:
            self._spare_bursts.append(burst)
        return results

    def step(self, inputs: Mapping[str, Any], state: dict[str, Any]) -> Arrays:
        with self._lock, self.device:
            return self.executor.step(inputs, state)

    def warm_up(self, feed: Mapping[str, Any]) -> None:
        """Other threads go first, or each of a decoder's steps would wait for a context to be made."""
        contexts, calls, end = self.executor.contexts, None, time.monotonic() + _MOST_WAIT_SECONDS
        while calls is None or ((calls != contexts.calls or self._lock.locked()) and time.monotonic() < end):
            calls = contexts.calls
            time.sleep(_PAUSE_SECONDS)
        with self._lock, self.device:
            self.executor.start(feed)
            self.executor.loaded.stream.synchronize()

    def device_time(self, feed: Mapping[str, Any], runs: int) -> float:
        feed = self._signature.inputs(feed)
        with self._lock, self.device:
            return profiling.device_time(self.executor, feed, runs)

    def layer_times(self, feed: Mapping[str, Any], runs: int) -> dict[str, float]:
        feed = self._signature.inputs(feed)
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
            self._spare_bursts.clear()
            self._release()
