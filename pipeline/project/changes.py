"""Say in words which jobs of a plan would run, and why."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.project.layout import Layout, whole
from pipeline.report import metrics
from pipeline.runtime import trt
from pipeline.workflow import stamps
from pipeline.workflow.key import JobId, Key

_TITLES = {module: trt.TITLES[backend] for backend, module in trt.MODULES.items()}
_BOOKKEEPING = ("made_from", "deployed", "plan", "template")
_LONGEST = 60


def pending(plan: Mapping[JobId, Key], layout: Layout, by_dvc: Mapping[JobId, str | None]) -> dict[JobId, list[str]]:
    """Return the reasons of each job that is not current. `by_dvc` has those of DVC's own records."""
    found: dict[JobId, list[str]] = {}
    for job, key in plan.items():
        if by_dvc and (key.stage, whole(key.name)) not in by_dvc:
            continue  # this dvc.yaml has no such stage
        earlier = [label(plan[read]) for read in key.reads() if read in found]
        after = (
            [f"after {earlier[-1]}" + (f" and {len(earlier) - 1} more" if len(earlier) > 1 else "")] if earlier else []
        )
        own = _of_report(key, layout) if key.stage == "report" else stamps.why_stale(key, layout)
        made_by = stamps.maker(layout.output(key.stage, key.name)) or layout.recorded(*job)
        changes = list(differences(made_by, key)) if made_by else ["it is new"]
        recorded = by_dvc.get((key.stage, whole(key.name)))
        if reasons := (changes if own else []) or after or [reason for reason in (own, recorded) if reason][:1]:
            found[job] = reasons
    return found


def label(key: Key) -> str:
    return str(key).replace("@", " ")


def _of_report(key: Key, layout: Layout) -> str | None:
    current = (found := metrics.read(layout.metrics)) and found.is_current(key.settings.plan)
    return None if current and key == layout.recorded(key.stage, key.name) else "it is missing or stale"


def differences(old: Key, new: Key) -> Iterator[str]:
    if old.skip != new.skip:
        yield f"it is now skipped: {new.skip}" if new.skip else "it is no longer skipped"
        return
    for name, before, after in _changed(old.libraries, new.libraries):
        yield f"{_TITLES.get(name, name)} {before or 'none'} → {after or 'none'}"
    if old.gpu != new.gpu:
        yield "GPU " + " → ".join(key.gpu.name if key.gpu else "none" for key in (old, new))
    for name, before, after in _changed(old.settings.to_json(), new.settings.to_json()):
        if name not in _BOOKKEEPING:
            yield f"{name} {_shown(before)} → {_shown(after)}"
    for name, _, _ in _changed(old.traced, new.traced):
        yield f"{name} changed"
    for path, before, after in _changed(old.files, new.files):
        yield f"{path} {'changed' if before and after else 'is now read' if after else 'is no longer read'}"
    if old.code != new.code:
        yield "trt-pipeline's code changed"


def _changed(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _changed(before, after, f"{prefix}{name}.")
        elif json.dumps(before) != json.dumps(after):
            yield prefix + name, before, after


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        value = {name: item for name, item in value.items() if item is not None}
    text = "unset" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"
