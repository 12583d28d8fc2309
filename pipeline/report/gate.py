"""Decide from the engines' statuses, and from those of a baseline, whether a run may pass."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.config.release import Gate
from pipeline.console import say, warn
from pipeline.errors import PipelineError
from pipeline.report import comparison, metrics, wording
from pipeline.report.metrics import Entries
from pipeline.results import ADD_SAMPLES, FAILED, PASSED, SKIPPED, UNVERIFIED, Baseline


def refusal(engines: Entries, gate: Gate, baseline: Baseline | None = None) -> str | None:
    """Return why the gate refuses the release, if it does."""
    if not (engines := metrics.of_target(engines, gate.target)):
        return f"no engine is for the target '{gate.target}', so nothing was checked. Choose another."
    refused = (FAILED, UNVERIFIED, SKIPPED) if gate.require_gpu else (FAILED,)
    if stopped := [f"\n  {name}: {e.status}: {e.reason}" for name, e in engines.items() if e.status in refused]:
        rule = " (`gate.require_gpu` lets only `passed` engines through)" if gate.require_gpu else ""
        return f"{len(stopped)} of {len(engines)} engines do not pass{rule}:{''.join(stopped)}"
    if not baseline:
        return None
    changes = _compared(engines, baseline)
    worse = [f"  {change.name}: {fault}" for change in changes for fault in _regressions(change, gate)]
    broken = [
        f"  {change.name}: {text}"
        for change in changes
        if not gate.allow_interface_change and (change.is_successor or change.earlier_name not in engines)
        for text in change.interface_changes(only_breaking=True)
    ]
    lines = []
    if worse:
        lines += [f"worse than at {baseline.revision}:", *worse]
        lines.append("If that is intended, raise the limit or move `gate.baseline`.")
    if broken:
        lines += [f"the interface differs from that at {baseline.revision}, which breaks its clients:", *broken]
        lines.append("If that is intended, set `gate.allow_interface_change: true` for this release.")
    return "\n".join(lines) or None


def enforce(engines: Entries, gate: Gate, baseline: Baseline | None = None) -> None:
    if reason := refusal(engines, gate, baseline):
        raise PipelineError(reason)
    engines = metrics.of_target(engines, gate.target)
    if baseline:
        _warn_of_what_is_not_compared(baseline, engines, gate)
    named = {status: [n for n, e in engines.items() if e.status == status] for status in (PASSED, UNVERIFIED, SKIPPED)}
    if not_run := [name for name in named[UNVERIFIED] if engines[name].checked_on != "gpu"]:
        warn(f"No GPU has run {', '.join(not_run)}. Run `dvc repro` on a GPU before you deploy.")
    if on_noise := [name for name in named[UNVERIFIED] if engines[name].needs_samples]:
        warn(f"Only random inputs have checked {', '.join(on_noise)}. {ADD_SAMPLES}")
    if named[SKIPPED]:
        warn(f"This machine cannot build {', '.join(named[SKIPPED])}.")
    say("Gate: " + ", ".join(f"{len(names)} {status}" for status, names in named.items() if names) + ".")


def _compared(engines: Entries, baseline: Baseline) -> list[comparison.Change]:
    return [c for c in comparison.compare(engines, baseline) if c.before and c.after and c.after.status != SKIPPED]


def _warn_of_what_is_not_compared(baseline: Baseline, engines: Entries, gate: Gate) -> None:
    if new := [change.name for change in comparison.compare(engines, baseline) if not change.before]:
        warn(f"{baseline.revision} has no engine to compare these with: {', '.join(new)}.")
    changes = _compared(engines, baseline)
    for change in changes:
        for note in change.notes():
            warn(f"{change.name}, against {baseline.revision}: {note}.")
    if gate.max_accuracy_drop is not None and all(change.accuracy_drop is None for change in changes):
        warn(f"`gate.max_accuracy_drop` checked nothing: no engine has `labels` both here and at {baseline.revision}.")
    if gate.max_slowdown is not None and not any(change.timings() for change in changes):
        warn(f"`gate.max_slowdown` checked nothing: no engine was timed on the same GPU at {baseline.revision}.")


def _regressions(change: comparison.Change, gate: Gate) -> Iterator[str]:
    old, new = change.before, change.after
    assert old and new
    if gate.max_accuracy_drop is not None and old.accuracy is not None:
        name, was = "metric" if old.metric else "accuracy", wording.score(old.accuracy, old.metric)
        if change.accuracy_drop is None or new.accuracy is None:
            how = " in that way" * (new.accuracy is not None)
            yield f"its {name} was {was}, and is no longer measured{how}, so max_accuracy_drop cannot be met"
        elif change.accuracy_drop > gate.max_accuracy_drop:
            limit = f"max_accuracy_drop {gate.max_accuracy_drop:g}"
            yield f"{name} fell from {was} to {wording.score(new.accuracy, new.metric)}, beyond {limit}"
    # A further engine in another precision replaces nothing, and may well be slower.
    if gate.max_slowdown is not None and (change.is_successor or old.precision == new.precision):
        yield from (
            f"{text}, beyond max_slowdown {gate.max_slowdown:g}" for text in change.slowdowns(gate.max_slowdown)
        )
