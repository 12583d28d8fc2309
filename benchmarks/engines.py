"""Build the engines of a benchmark's project side by side."""

from __future__ import annotations

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from pipeline.project import params, planner
from pipeline.project.layout import Layout
from pipeline.results import PASSED, VERDICT, Verdict
from pipeline.stages import runner


def _update(project: Path, stage: str, name: str) -> None:
    runner.update(project, stage, [name], run=runner.run_planned, exclusive=False)


def update(project: Path, stage: str, jobs: int | None = None) -> None:
    """The engines share their model's jobs, so each model is taken through those first."""
    loaded = params.load(project)
    planner.write(planner.make(loaded), Layout.of(project))
    with ProcessPoolExecutor(jobs or len(loaded.engines), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(functools.partial(_update, project, "simplify"), loaded.models))
        list(pool.map(functools.partial(_update, project, stage), loaded.engines))


def validated(project: Path, name: str) -> tuple[Path, dict[str, Any]]:
    """Return the folder of an engine that has passed, and what the results say of it."""
    verdict = Verdict.load((folder := Layout.of(project).output("validate", name)) / VERDICT)
    if verdict.status != PASSED:
        raise SystemExit(f"{name} is {verdict.status}: {verdict.reason}")
    kept = {"backend", "toolchain", "tuning", "padding", "split_batches"}
    precision = params.load(project).engines[name].precision
    return folder, {"engine": name, "precision": precision, **verdict.model_dump(mode="json", include=kept)}
