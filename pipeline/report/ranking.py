"""Compare the speed of a model's engines. This only advises: `deploy` says what is deployed."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.report.metrics import PASSED, Entries

_BITS = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "fp8": 8}
_NOISE = 1.05


def _times(entries: Sequence[Mapping[str, Any]], measure: str) -> list[float] | None:
    """Return each engine's geometric mean over the shapes that all were timed at, if there are any."""
    timed = [{shape: t[measure] for shape, t in entry.get("timings", {}).items() if measure in t} for entry in entries]
    shapes = set(timed[0]).intersection(*timed) if timed else set()
    return [statistics.geometric_mean(times[shape] for shape in shapes) for times in timed] if shapes else None


def ranked(engines: Entries) -> dict[str, dict[str, Any]]:
    """Mark each model's fastest `passed` engine on each GPU, and warn of one that is slower than a higher precision."""
    result = {name: {**entry, "recommended": False} for name, entry in engines.items()}
    rivals: dict[tuple[str, str | None], list[str]] = {}
    for name, entry in engines.items():
        if entry["status"] == PASSED:
            rivals.setdefault((entry["model"], entry.get("gpu")), []).append(name)
    for passed in rivals.values():
        if times := _times([engines[name] for name in passed], "p50_ms"):
            result[passed[times.index(min(times))]]["recommended"] = True
    for (name, low), (other, high) in itertools.permutations(engines.items(), 2):
        alike = all(low.get(key) == high.get(key) for key in ("model", "gpu", "path", "backend"))
        if not alike or _BITS[low["precision"]] >= _BITS[high["precision"]] or high["status"] != PASSED:
            continue
        if (pair := _times([low, high], "device_ms")) and pair[0] > _NOISE * pair[1]:
            slower = (
                f"It takes {pair[0] / pair[1]:.2f} times as long on the GPU as {other}, which is {high['precision']}."
            )
            result[name]["warnings"] = [*result[name]["warnings"], slower]
    return result
