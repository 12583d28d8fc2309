"""Mark the reports, and set the package aside, when a new plan or a rerun outdates them."""

from __future__ import annotations

import shutil
from collections.abc import Mapping

from pipeline.project import ownership
from pipeline.project.layout import Layout
from pipeline.report import publish
from pipeline.results import PlannedEngine
from pipeline.workflow import stamps
from pipeline.workflow.declarations import ALL, STEPS
from pipeline.workflow.key import JobId, Key


def is_deployed(key: Key, engines: Mapping[str, PlannedEngine]) -> bool:
    """Whether a job makes or validates an engine that is packaged."""
    per = STEPS[key.stage].per
    names = (engine.model if per == "model" else name for name, engine in engines.items() if engine.deploy)
    return per != "project" and key.stage != "benchmark" and key.name in names


def by_plan(plan: Mapping[JobId, Key], changed: list[Key], layout: Layout) -> None:
    report, package = plan["report", ALL].settings, plan["package", ALL].settings
    reread = [key for key in changed if key.traced]  # the hashes of the plan do not cover that
    publish.outdate(layout.metrics, None if reread else report.plan)
    maker = stamps.maker(layout.package)
    is_current = maker and maker.settings.deployed == package.deployed
    if not is_current or any(is_deployed(key, report.engines or {}) for key in reread):
        _set_package_aside(layout)


def by_job(key: Key, layout: Layout) -> None:
    ownership.refuse(ownership.in_the_way([("report", ALL)], layout))
    publish.outdate(layout.metrics)
    report = layout.recorded("report", ALL)
    if report and is_deployed(key, report.settings.engines or {}):
        _set_package_aside(layout)


def _set_package_aside(layout: Layout) -> None:
    """Rename it, so that nobody deploys it. A mark inside it would make `dvc pull` refuse to replace it."""
    if layout.package.is_dir():
        ownership.refuse(ownership.in_the_way([("package", ALL)], layout))
        shutil.rmtree(layout.stale_package, ignore_errors=True)
        layout.package.rename(layout.stale_package)
