"""`trt-pipeline status`: say what `dvc repro` would run, and why."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from pipeline.console import say
from pipeline.project import changes, ownership, params, planner, tracked
from pipeline.project.layout import Layout
from pipeline.report import metrics, wording
from pipeline.workflow.declarations import ALL, STEPS

_NAMED_REASONS = 4


def run(path: Path, as_json: bool) -> None:
    settings = params.load(path)
    layout = Layout(settings.root)
    ours, upstream = tracked.changed_stages(layout)
    rows: list[dict[str, Any]] = [
        {"stage": stage, "name": None, "reasons": [reason]} for stage, reason in upstream.items()
    ]
    plan = planner.make(settings, check_dvc=True, remember=False)
    for (stage, name), reasons in changes.pending(plan, layout, ours).items():
        rows.append({"stage": stage, "name": None if STEPS[stage].per == "project" else name, "reasons": reasons})
    ownership.refuse(ownership.in_the_way(plan, layout))
    found = metrics.read(layout.metrics)
    refusal = found.refusal if found and found.is_current(plan["report", ALL].settings.plan) else None
    if as_json:
        say(json.dumps({"refusal": refusal, "current": not (rows or refusal), "jobs": rows}, indent=2))
    else:
        if refusal:
            say(f"{wording.REFUSED}: {refusal}")
        for row in rows:
            say(_line(row))
        if upstream:
            say("The jobs that read those files run too, if the files change.")
        if not refusal:
            say("Run `dvc repro`; with --pull it fetches what has been pushed." if rows else "Everything is current.")
    sys.exit(1 if rows or refusal else 0)


def _line(row: dict[str, Any]) -> str:
    reasons = row["reasons"]
    more = f"; and {len(reasons) - _NAMED_REASONS} more" if len(reasons) > _NAMED_REASONS else ""
    return f"{' '.join(filter(None, (row['stage'], row['name'])))}: {'; '.join(reasons[:_NAMED_REASONS])}{more}"
