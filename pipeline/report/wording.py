"""The phrases that the terminal, the page and the summary share."""

from __future__ import annotations

from collections import Counter

from pipeline.config.tolerances import COCO, metric_named
from pipeline.report.metrics import Entries
from pipeline.results import ADD_SAMPLES, FAILED, PASSED, SKIPPED, UNVERIFIED, EngineMetrics, Verdict, describe_rewrites

STALE = "This report is stale: the project has changed since it was made. Run dvc repro."
REFUSED = "The gate refuses this release"


def verdict(engines: Entries) -> tuple[str, str]:
    """Return the worst status, and a sentence that sums up all."""
    counts, total = Counter(entry.status for entry in engines.values()), len(engines)
    worst = next(status for status in (FAILED, UNVERIFIED, SKIPPED, PASSED) if counts[status])
    lacks_samples = any(entry.status == UNVERIFIED and entry.needs_samples for entry in engines.values())
    happened = {
        FAILED: "failed",
        UNVERIFIED: "built, but did not run on a GPU" + " with real samples" * lacks_samples,
        SKIPPED: "skipped",
        PASSED: "passed on a GPU",
    }
    if counts[worst] == total:
        return worst, f"{'The engine' if total == 1 else f'All {total} engines'} {happened[worst]}"
    others = "".join(f", {counts[status]} {status}" for status in happened if counts[status] and status != worst)
    return worst, f"{counts[worst]} of {total} engines {happened[worst]}{others}"


def to_verify(entry: EngineMetrics) -> str:
    """Say what an unverified engine lacks."""
    steps = [ADD_SAMPLES] * entry.needs_samples + ["Run `dvc repro` on a GPU."] * (entry.checked_on != "gpu")
    return " ".join(steps)


def ran_on(entry: EngineMetrics) -> str:
    return str(entry.gpu or ("CPU, as a graph" if entry.checked_on else ""))


def limit(entry: Verdict) -> float | None:
    """Return `max_error`, where one limit holds for every output."""
    return None if isinstance(entry.budget.get("max_error"), dict) else entry.max_error


def error(entry: Verdict) -> str:
    if entry.error is None:
        return ""
    return f"{entry.error:.1e}" + (f" / {limit(entry):g}" if limit(entry) else "")


def score(value: float, metric: object) -> str:
    """Top-1 is a share, and a `validate.metric` any number."""
    return f"{value:.4g}" if metric else f"{value:.2%}"


def accuracy(entry: EngineMetrics) -> str:
    own, source = entry.accuracy, entry.source_accuracy
    metric = entry.budget.get("metric")
    name = "mAP " * (metric_named(metric) == COCO)
    return "" if own is None or source is None else f"{name}{score(own, metric)} ({score(source, metric)})"


def latencies(entry: EngineMetrics) -> list[str]:
    return [f"{timing.p50_ms:.3f} ms, {shape}" for shape, timing in entry.timings.items()]


def problems(entry: EngineMetrics) -> list[str]:
    """Return what a reviewer must read about an engine."""
    reason = [f"{entry.status}: {entry.reason}"] if entry.status in (FAILED, SKIPPED) or entry.needs_samples else []
    return [*reason, *entry.warnings, *([describe_rewrites(entry.rewrites)] if entry.rewrites else ())]
