"""`trt-pipeline diff`: say what has changed for each engine since a git revision."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pipeline.console import say, warn
from pipeline.errors import PipelineError
from pipeline.project import baselines
from pipeline.project.layout import Layout
from pipeline.report import comparison, metrics, summary, wording


def run(params: Path, revision: str, as_markdown: bool, as_json: bool) -> None:
    layout = Layout.of(params)
    found = metrics.read(layout.metrics)
    if not (found and (engines := found.entries())):
        raise PipelineError(f"{layout.metrics} is missing or damaged. Run `dvc repro`.")
    if found.stale:
        warn(wording.STALE)
    earlier = baselines.at(revision, layout.root)
    changes = comparison.compare(engines, earlier)
    if as_json:
        by_name = {change.name: _as_json(change) for change in changes}
        say(json.dumps({"refusal": found.refusal, "revision": revision, "engines": by_name}, indent=2))
    elif as_markdown:
        say("\n\n".join([*summary.of_refusal(found.refusal), summary.changes_since(engines, earlier)]))
    else:
        if found.refusal:
            say(f"{wording.REFUSED}: {found.refusal}")
        for change in changes:
            status, *figures = change.row()
            named = (
                f"{title.lower()} {text}" for title, text in zip(comparison.HEAD[2:], figures, strict=True) if text
            )
            say(f"{change.title}: {'unchanged' if change.before == change.after else '; '.join((status, *named))}")
            for note in change.notes():
                say(f"  {note}")


def _as_json(change: comparison.Change) -> dict[str, Any]:
    return {
        "earlier_name": change.earlier_name,
        "before": change.before and change.before.to_json(),
        "after": change.after and change.after.to_json(),
        "accuracy_drop": change.accuracy_drop,
        "interface_changes": change.interface_changes(),
    }
