"""Decide from the engines' statuses whether a run may pass."""

from collections.abc import Iterator

from pipeline.config.release import Gate
from pipeline.console import say, warn
from pipeline.errors import PipelineError
from pipeline.report import comparison, wording
from pipeline.report.metrics import Entries
from pipeline.results import FAILED, PASSED, SKIPPED, UNVERIFIED, Baseline


def enforce(engines: Entries, gate: Gate, baseline: Baseline | None = None) -> None:
    if not engines:
        raise PipelineError(f"no engine is for the target '{gate.target}', so nothing was checked. Choose another.")
    refused = (FAILED, UNVERIFIED, SKIPPED) if gate.require_gpu else (FAILED,)
    stopped = [f"\n  {name}: {e.status}: {e.reason}" for name, e in engines.items() if e.status in refused]
    if stopped:
        rule = " (`gate.require_gpu` lets only `passed` engines through)" if gate.require_gpu else ""
        raise PipelineError(f"{len(stopped)} of {len(engines)} engines do not pass{rule}:{''.join(stopped)}")
    if baseline:
        _hold_to(baseline, engines, gate)
    named = {status: [n for n, e in engines.items() if e.status == status] for status in (PASSED, UNVERIFIED, SKIPPED)}
    if named[UNVERIFIED]:
        warn(f"No GPU has run {', '.join(named[UNVERIFIED])}. Run `dvc repro` on a GPU before you deploy.")
    if named[SKIPPED]:
        warn(f"This machine cannot build {', '.join(named[SKIPPED])}.")
    say("Gate: " + ", ".join(f"{len(names)} {status}" for status, names in named.items() if names) + ".")


def _hold_to(baseline: Baseline, engines: Entries, gate: Gate) -> None:
    compared = comparison.compare(engines, baseline)
    if new := [change.name for change in compared if not change.before]:
        warn(f"{baseline.revision} has no engine to compare these with: {', '.join(new)}.")
    changes = [c for c in compared if c.before and c.after and c.after.status != SKIPPED]
    for change in changes:
        for note in change.notes():
            warn(f"{change.name}, against {baseline.revision}: {note}.")
    if gate.max_accuracy_drop is not None and all(change.accuracy_drop is None for change in changes):
        warn(f"`gate.max_accuracy_drop` checked nothing: no engine has `labels` both here and at {baseline.revision}.")
    if gate.max_slowdown is not None and not any(change.timings() for change in changes):
        warn(f"`gate.max_slowdown` checked nothing: no engine was timed on the same GPU at {baseline.revision}.")
    if worse := [f"\n  {change.name}: {fault}" for change in changes for fault in _faults(change, gate)]:
        advice = "If that is intended, raise the limit or move `gate.baseline`."
        raise PipelineError(f"worse than at {baseline.revision}:{''.join(worse)}\n{advice}")


def _faults(change: comparison.Change, gate: Gate) -> Iterator[str]:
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
    replaces = change.name == change.earlier_name or old.precision == new.precision or (old.deploy and new.deploy)
    if gate.max_slowdown is not None and replaces:
        yield from (
            f"{text}, beyond max_slowdown {gate.max_slowdown:g}" for text in change.slowdowns(gate.max_slowdown)
        )
