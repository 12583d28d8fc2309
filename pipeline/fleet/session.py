"""One run of the fleet, from the plan to the report."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.console import say
from pipeline.errors import PipelineError, SettingsError
from pipeline.fleet import cluster, dvc_state, transfer
from pipeline.fleet.dispatch import Dispatch
from pipeline.fleet.progress import ProgressTable
from pipeline.project import params as settings
from pipeline.project import planner, targets, tracked
from pipeline.project.layout import Layout, whole
from pipeline.project.params import Params
from pipeline.runtime import trt
from pipeline.stages import report, runner
from pipeline.workflow import host
from pipeline.workflow.declarations import ALL
from pipeline.workflow.key import JobId


def run(path: Path, address: str | None, jobs: int | None, wait: float) -> None:
    params = settings.load(path)
    layout = Layout(params.root)
    with dvc_state.opened(layout) as dvc:
        earlier, planned = dvc.before_plan(), dvc.params_file()
    if planned and planned.resolve() != path.resolve():
        raise SettingsError(
            f"The fleet runs dvc.yaml, which reads {planned.name} and not {path}. Put the settings in that file."
        )
    if earlier:
        if status := tracked.run_dvc(layout, "repro", *earlier):
            sys.exit(status)
        params = settings.load(path)  # it may have changed during training
    if address:
        transfer.refuse_absolute_paths(params)
    own_plan = planner.make(params, check_dvc=True)  # a fault shows before Ray starts
    with (
        runner.alone(layout),
        dvc_state.opened(layout) as dvc,
        cluster.connected(address, jobs, params.targets.values()) as ray,
    ):
        patience = wait if address else 0  # nobody joins a Ray of our own
        nodes, plan, absent = _plan(ray, params, own_plan, patience, local=not address)
        planner.write(plan, layout)
        if with_parts := sorted({whole(name) for name in params.models if "/" in name}):
            say(f"These have parts, and run on this machine after the others: {', '.join(with_parts)}.")
        sent = {job: key for job, key in plan.items() if "/" not in key.name}
        table = ProgressTable(sent, layout)
        dispatch = Dispatch(ray, nodes, dvc, params, sent, table)
        with table.shown():
            dispatch.run(jobs, patience)
    problems = [*absent, *_conclude(plan, dispatch.faults, table, layout)]
    if problems:
        raise PipelineError("\n".join(problems))


def _conclude(plan: planner.Plan, faults: Mapping[JobId, str], table: ProgressTable, layout: Layout) -> Iterator[str]:
    """Write the report, and yield what went wrong. After a fault, `dvc repro` would stop at the same job."""
    if faults:
        reasons = {name: f"{plan[job]}: {why}" for job, why in faults.items() for name in table.engines_of(plan[job])}
        reasons |= {name: "it has parts, which run only after all other jobs" for stage, name in plan if "/" in name}
        report.run(plan["report", ALL], layout, layout.reports, reasons)
        yield f"These jobs failed, and the others are recorded: {', '.join(str(plan[job]) for job in faults)}."
    elif tracked.run_dvc(layout, "repro", "--quiet"):  # or it lists every stage that is current
        yield "The closing `dvc repro` failed, in the gate or another late stage. Run it to see all that it says."


def _plan(
    ray: Any, params: Params, own_plan: planner.Plan, wait: float, local: bool
) -> tuple[cluster.Nodes, planner.Plan, list[str]]:
    """Plan each target for one of its workers. Also say which targets have work left, and no worker."""
    here = host.describe(Layout(params.root).memo)
    compared = {*trt.MODULES.values(), *(name for key in own_plan.values() for name in key.libraries)}
    used = {e.target: params.targets[e.target] for e in params.engines.values() if e.target}
    nodes = cluster.Nodes(ray, here, compared, used, local)
    nodes.refresh()
    remote = {name: target for name, target in used.items() if not targets.is_here(target.gpu, here.gpu)}
    only = targets.limit(params, None)
    unmade = {
        name: engine.target
        for name, engine in params.engines.items()
        if engine.target in remote and not own_plan["benchmark", name].settings.made_from
        if not engine.optional and only in (None, engine.target)
    }
    if wait and (lacking := sorted({name for name in unmade.values() if not nodes.of_target(remote[name])})):
        say(f"Waiting up to {wait:g} s for a worker of {', '.join(lacking)}.")
        nodes.await_targets([remote[name] for name in lacking], wait)
    workers = {name: found for name, target in remote.items() if (found := nodes.of_target(target))}
    absent = [
        f"No worker offers the target {name} ({', '.join([target.gpu, *cluster.resources_of(target)])}), so these are "
        f"skipped: {', '.join(engine for engine, own in unmade.items() if own == name)}."
        for name, target in remote.items()
        if name in unmade.values() and name not in workers
    ]
    return nodes, planner.make(params, workers=workers) if workers else own_plan, absent
