"""Compare the speed of a model's engines. This only advises: `deploy` says what is deployed."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence

from pipeline.report.metrics import Entries
from pipeline.results import FAILED, PASSED, EngineMetrics, Timing

_BITS = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "fp8": 8}
_NOISE = 1.05
_NEARLY_ALL = 0.9


def _times(entries: Sequence[EngineMetrics], measure: Callable[[Timing], float | None]) -> list[float] | None:
    """Return each engine's geometric mean over the shapes that all were timed at, if there are any."""
    timed = [{shape: ms for shape, timing in entry.timings.items() if (ms := measure(timing))} for entry in entries]
    shapes = set(timed[0]).intersection(*timed) if timed else set()
    return [statistics.geometric_mean(times[shape] for shape in shapes) for times in timed] if shapes else None


def ranked(engines: Entries) -> Entries:
    """Mark each model's fastest `passed` engine on each GPU, and warn of a lower precision that gains nothing."""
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
        if not alike or _BITS[low.precision] >= _BITS[high.precision] or high.status == FAILED:
            continue
        if text := _no_gain(low, high, other):
            result[name] = result[name].model_copy(update={"warnings": [*result[name].warnings, text]})
    return result


def _no_gain(low: EngineMetrics, high: EngineMetrics, other: str) -> str:
    """Say where an engine is slower or larger than one of a higher precision, and for a quantized one, why."""
    found, is_quantized = [], _BITS[low.precision] == _BITS["int8"]
    pair = _times([low, high], lambda timing: timing.device_ms) if high.status == PASSED else None
    if pair and pair[0] > _NOISE * pair[1]:
        found.append(
            f"It takes {pair[0] / pair[1]:.2f} times as long on the GPU as {other}, which is {high.precision}."
        )
        found += [_why_slower(low)] if is_quantized else []
    if is_quantized and low.size_mib and high.size_mib and low.size_mib > _NOISE * high.size_mib:
        found.append(f"Its file has {low.size_mib:g} MiB, and that of {other} {high.size_mib:g} MiB.")
        found.append(_why_larger(low))
    return " ".join(found)


def _why_slower(low: EngineMetrics) -> str:
    if (share := low.low_precision_share) is not None and share < _NEARLY_ALL:
        return f"Only {share:.0%} of its FLOPs are in {low.precision}, and each change of precision costs a kernel."
    return (
        "Its matmuls and convolutions are quantized, so they are likely too small to repay quantizing their inputs. "
        "Try a larger batch; `slowest_layers` in metrics.json shows where the time goes."
    )


def _why_larger(low: EngineMetrics) -> str:
    if (share := low.low_precision_share) is not None and share < _NEARLY_ALL:
        return f"Only {share:.0%} of its FLOPs are in {low.precision}, so many weights are as large as before."
    return (
        f"{low.precision} shrinks only the weights of matmuls and convolutions. If those are few, its scales and "
        "further kernels outweigh that."
    )
