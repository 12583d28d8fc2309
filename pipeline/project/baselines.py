"""Read the engines of an earlier git revision, to compare with."""

from __future__ import annotations

import json
from pathlib import Path

from pipeline import git
from pipeline.console import warn
from pipeline.errors import PipelineError
from pipeline.project.layout import Layout
from pipeline.project.params import Params
from pipeline.report import comparison, metrics
from pipeline.results import Baseline


def at(revision: str, root: Path) -> Baseline:
    if not (commit := git.commit_of(root, revision)):
        raise PipelineError(
            f"git knows no revision '{revision}' here. Check its spelling; in a shallow clone, fetch it first, as with "
            "`git fetch --tags`."
        )
    path = Layout(root).metrics
    try:
        found = metrics.parse(json.loads(git.show(path, commit) or b""), f"reports/metrics.json at '{revision}'")
    except ValueError:
        found = None
    if not (found and (entries := found.entries())):
        raise PipelineError(
            f"'{revision}' has no readable reports/metrics.json. Name a revision that has committed one."
        )
    if found.stale:
        warn(f"The report at '{revision}' is stale, so its figures are those of an earlier run.")
    return Baseline(revision=revision, engines={name: comparison.released(entry) for name, entry in entries.items()})


def of_gate(params: Params) -> Baseline | None:
    try:
        return at(params.gate.baseline, params.root) if params.gate.baseline else None
    except PipelineError as error:
        raise params.document.error(("gate", "baseline"), str(error)) from None
