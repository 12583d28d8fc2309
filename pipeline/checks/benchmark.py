"""Measure an engine at its tuned shapes, on real samples."""

import functools
import itertools
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.checks import timing
from pipeline.data import batches, ranges
from pipeline.data.store import Reference
from pipeline.runtime import Engine


def measure(folder: Path, reference: Reference) -> dict[str, Any]:
    interface, points = reference.interface, ranges.opt_points(reference.ranges)
    timings = {}
    with Engine.load(folder) as engine:
        for batch in itertools.islice(reference.batches(), len(ranges.checked_points(reference.ranges))):
            point = batches.point_of(batch.inputs, interface)
            if point in points:
                latency = timing.latency(functools.partial(engine, batch.inputs))
                timings[",".join(f"{axis}={size}" for axis, size in point.items()) or "fixed"] = {
                    **asdict(latency),
                    "device_ms": round(engine.device_time(batch.inputs), 4),
                    "samples_per_s": round(batches.row_count(batch.inputs, interface) / latency.p50_ms * 1e3, 1),
                }
    return {"timings": timings}
