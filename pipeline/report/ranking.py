"""Compare the speed of a model's engines. This only advises: `deploy` says what is deployed."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence

from pipeline.report.metrics import Entries
from pipeline.results import PASSED, EngineMetrics, Timing

_BITS = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "fp8": 8}
_NOISE = 1.05


def _times(entries: Sequence[EngineMetrics], measure: Callable[[Timing], float | None]) -> list[float] | None:
    """Return each engine's geometric mean over the shapes that all were timed at, if there are any."""
    timed = [{shape: ms for shape, timing in entry.timings.items() if (ms := measure(timing))} for entry in entries]
    shapes = set(timed[0]).intersection(*timed) if timed else set()
    return [statistics.geometric_mean(times[shape] for shape in shapes) for times in timed] if shapes else None


def ranked(engines: Entries) -> Entries:
    """Mark each model's fastest `passed` engine on each GPU, and warn of one that is slower than a higher precision."""
    result = {name: entry.model_copy(update={"recommended": False}) for name, entry in engines.items()}
    candidates: dict[tuple[str, str | None], list[str]] = {}
    for name, entry in engines.items():
        if entry.status == PASSED:
            candidates.setdefault((entry.model, entry.gpu), []).append(name)
    for passed in candidates.values():
        if times := _times([engines[name] for name in passed], lambda timing: timing.p50_ms):
            fastest = passed[times.index(min(times))]
            result[fastest] = result[fastest].model_copy(update={"recommended": True})
    for (name, low), (other, high) in itertools.permutations(engines.items(), 2):
        alike = (low.model, low.gpu, low.path, low.backend) == (high.model, high.gpu, high.path, high.backend)
        if not alike or _BITS[low.precision] >= _BITS[high.precision] or high.status != PASSED:
            continue
        if (pair := _times([low, high], lambda timing: timing.device_ms)) and pair[0] > _NOISE * pair[1]:
            slower = f"It takes {pair[0] / pair[1]:.2f} times as long on the GPU as {other}, which is {high.precision}."
            result[name] = result[name].model_copy(update={"warnings": [*result[name].warnings, slower]})
    return result
