"""Measure an engine at its tuned shapes, on real samples."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data import batches, pixels, ranges
from pipeline.data.batches import Batch
from pipeline.data.interface import BATCH
from pipeline.data.store import Reference
from pipeline.results import LayerTime, Timing
from pipeline.runtime import Engine, cuda
from pipeline.runtime.manifest import Arrays, Manifest
from pipeline.speed import timing

_SLOWEST_LAYERS = 5
Baseline = Callable[[Arrays], Callable[[], None] | None]  # prepares one run of the source model on the GPU


def tuned_batches(reference: Reference) -> dict[str, Batch]:
    """Return a batch for each `opt` point, under a label such as `batch=32`."""
    points, found = ranges.opt_points(reference.ranges, reference.profiles), {}
    checked = ranges.checked_points(reference.ranges, reference.profiles)
    for batch in itertools.islice(reference.batches(), len(checked)):
        if (point := batches.point_of(batch.inputs, reference.interface)) in points:
            found[",".join(f"{axis}={size}" for axis, size in point.items()) or "fixed"] = batch
    return found


def measure(
    folder: Path, reference: Reference, baseline: Baseline | None
) -> tuple[dict[str, Timing], dict[str, dict[str, float]]]:
    """Return the timings and every layer's time, each by shape."""
    interface, timings, layers = reference.interface, {}, {}
    tuned = tuned_batches(reference)
    # This starts CUDA and imports TensorRT, which no one shape should be charged for.
    Engine.load(folder, allow_failed=True).close()
    for label, batch in tuned.items():
        timings[label], layers[label] = _of_engine(folder, batch.inputs, batches.row_count(batch.inputs, interface))
    for label, batch in tuned.items():
        own = timings[label].device_ms
        if own and baseline and (run := baseline(pixels.to_model(batch.inputs, interface))):
            source = timing.latency(run).p50_ms
            timings[label] = timings[label].model_copy(update={"source_ms": source, "speedup": round(source / own, 2)})
    return timings, layers


def _of_engine(folder: Path, inputs: Arrays, rows: int) -> tuple[Timing, dict[str, float]]:
    free, start = _free_memory(), time.perf_counter()
    with Engine.load(folder, allow_failed=True) as engine:
        engine(inputs)
        started, used = time.perf_counter() - start, free - _free_memory()
        feed = {tensor.name: np.asarray(inputs[tensor.name], tensor.dtype) for tensor in engine.manifest.inputs}
        if _has_a_fixed_state(engine.manifest):  # its callers leave that on the GPU
            others = {name: array for name, array in feed.items() if name not in engine.manifest.state}
            latency = timing.latency(functools.partial(engine.session(), others))
            per_batch = latency.p50_ms / 1e3
        else:
            latency = timing.latency(functools.partial(engine, feed))
            per_batch = timing.interval(lambda count: engine.map(itertools.repeat(feed, count)), latency.calls)
        alone: dict[str, Any] = {"device_ms": round(engine.device_time(feed), 4)} if engine.has_device_time else {}
        layers = {name: round(milliseconds, 4) for name, milliseconds in engine.layer_times(feed).items()}
    slowest = sorted(layers, key=lambda name: -layers[name])[:_SLOWEST_LAYERS]
    return Timing(
        **asdict(latency),
        **alone,
        samples_per_s=round(rows / per_batch, 1),
        gpu_memory_mib=round(used / 2**20),
        start_s=round(started, 3),
        slowest_layers=[LayerTime(name=name, ms=layers[name]) for name in slowest],
    ), layers


def _has_a_fixed_state(manifest: Manifest) -> bool:
    """One that grows, or sets a shape, would leave its range while it is timed."""
    axes = {axis for tensor in manifest.inputs if tensor.name in manifest.state for axis in tensor.shape}
    is_fixed = axes.isdisjoint(manifest.dims.keys() - {BATCH}) and not manifest.profiles[-1].values
    return bool(manifest.state) and is_fixed and not manifest.hosted


def _free_memory() -> int:
    with cuda.Device(0):
        return cuda.free_memory()
