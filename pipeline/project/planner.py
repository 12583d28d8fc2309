"""Make the plan: check the settings, and write one key per job. A fault leaves the last plan as it was."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pipeline import paths
from pipeline.config import deploy
from pipeline.config.engine import EngineSettings
from pipeline.config.precision import QUANTIZED
from pipeline.console import warn
from pipeline.data import ranges
from pipeline.data.interface import Interface
from pipeline.dependencies.finder import Dependencies, Finder
from pipeline.errors import BadSetting, SettingsError
from pipeline.files import hash_json
from pipeline.project import baselines, key_files, leftovers, outdating, ownership, repairs, targets, tracked
from pipeline.project.layout import Layout, whole
from pipeline.project.params import Params
from pipeline.results import PlannedEngine
from pipeline.workflow import rules, stamps, traced
from pipeline.workflow.declarations import ALL, ENGINE_STEPS, STEPS, Goal, Uses
from pipeline.workflow.host import Description, Host, RemoteHost
from pipeline.workflow.job_settings import JobSettings
from pipeline.workflow.key import JobId, Key
from pipeline.workflow.planning import Planner

Plan = dict[JobId, Key]


def make(
    params: Params, check_dvc: bool = False, remember: bool = True, workers: Mapping[str, Description] | None = None
) -> Plan:
    """Return every job's key, in an order that they can run in. Without `remember`, no file is written.

    `workers` describes, by target, the machines that will make the engines which this one cannot.
    """
    layout = Layout(params.root)
    planner = Planner(layout, host := Host(layout.memo))
    goals, jobs = _goals(params, planner, check_dvc), list[Key]()
    for name in params.models:
        jobs += planner.keys("model", name, goals["model", name])
    kept = targets.Kept(layout)
    for name, engine in params.engines.items():
        goal, worker = goals["engine", name], (workers or {}).get(engine.target or "")
        with _located(params, engine.model, name):
            if not engine.target:
                jobs += _of_engine(name, goal, planner, layout)
                continue
            gpu = params.targets[engine.target].gpu
            made_from = targets.fingerprint(engine, gpu, jobs, [goal.compare_code.files, goal.build_code.files])
            if worker or targets.is_here(gpu, host.gpu):
                maker = Planner(layout, RemoteHost(layout.memo, worker)) if worker else planner
                jobs += targets.claimed(_of_engine(name, goal, maker, layout), gpu, made_from)
            else:
                reason = f"it is for {gpu}, where it has not been built from these settings and inputs"
                jobs += kept.keys(name, made_from, planner.traced_now) or _skipped(name, engine, reason)
    plan = {(key.stage, key.name): key for key in [*jobs, *_of_project(params, jobs, planner)]}
    _warn_of_traced(jobs, layout, host, check_dvc)
    _check_dims(params, plan, layout)
    if remember:
        layout.memo.save()
    return plan


def _goals(params: Params, planner: Planner, check_dvc: bool) -> dict[tuple[str, str], Goal]:
    """Find and hash the user's files behind each model and each engine."""
    host = planner.host
    finder = Finder(host.memo, host.libraries)
    needs: dict[tuple[str, str | None, str], Dependencies] = {}
    for name, model in params.models.items():
        with _located(params, name):
            needs[name, None, "model"] = finder.of_model(model)
    for name, engine in params.engines.items():
        with _located(params, engine.model, name):
            needs[engine.model, name, "validate"] = finder.of_tolerances(engine.tolerances)
            needs[engine.model, name, "build"] = finder.of_build(engine)
    if check_dvc:
        tracked.check_plan_deps(Layout(params.root), {p for found in needs.values() for p in found.paths}, host.memo)
    uses, goals = {}, {}
    for owner, found in needs.items():
        with _located(params, *owner[:2]):
            uses[owner] = Uses(finder.digests(found), frozenset(found.libraries))
    for name, model in params.models.items():
        with _located(params, name):
            rules.check_files(model, params.root)
        own = {title: engine for title, engine in params.engines.items() if engine.model == name}
        exports = not own or any(paths.named(engine.path).uses_onnx for engine in own.values())
        model_code = uses[name, None, "model"]
        goals["model", name] = Goal(host, model, model_code, EngineSettings(model=name), exports=exports)
        for title, engine in own.items():
            engine_code = uses[name, title, "validate"], uses[name, title, "build"]
            goals["engine", title] = Goal(host, model, model_code, engine, *engine_code)
    return goals


def _of_engine(name: str, goal: Goal, planner: Planner, layout: Layout) -> list[Key]:
    host, engine = planner.host, planner.chosen(name, goal.engine)
    goal = replace(
        goal, host=host, engine=engine, recorded_repair=Uses() if host.gpu else repairs.recorded(layout, name)
    )
    refusal = host.refusal(engine) or planner.lacking_quantizer(name, goal)
    obstacle = host.obstacle(engine, engine.precision, engine.repairs_engines)
    if engine.optional and (reason := str(refusal or obstacle or "").rstrip(".")):
        return _skipped(name, engine, reason)
    if refusal:
        raise refusal
    if obstacle and engine.precision in QUANTIZED and not layout.recorded("build", name):
        warn(f"{name} can be calibrated here, but not built: {obstacle}. `dvc repro precision` stops before that.")
    return planner.keys("engine", name, goal)


def _skipped(name: str, engine: EngineSettings, reason: str) -> list[Key]:
    return [Key(stage, name, engine.model, skip=reason) for stage in ENGINE_STEPS]


def _of_project(params: Params, earlier: Sequence[Key], planner: Planner) -> Iterator[Key]:
    baseline = baselines.of_gate(params)
    deployed = deploy.served(params.models, params.engines, None).values()
    engines = {
        name: PlannedEngine(model=e.model, precision=e.precision, deploy=name in deployed, target=e.target)
        for name, e in params.engines.items()
    }
    gate = params.gate.model_copy(update={"target": targets.limit(params, params.gate.target)})
    package = params.package.model_copy(update={"target": targets.limit(params, params.package.target)})
    served = deploy.served(params.models, params.engines, package.target)
    of_gate, of_package = (rules.model_dump(mode="json", exclude_defaults=True) for rules in (gate, package))
    planned = {name: e.to_json() for name, e in engines.items()}
    plan = hash_json([[key.planned_digest for key in earlier], planned, baseline and baseline.to_json(), of_gate])
    settings = JobSettings(engines=engines, plan=plan, baseline=baseline, gate=gate)
    yield planner.key("report", ALL, None, settings, Uses())
    yield planner.key("gate", ALL, None, JobSettings(gate=gate, plan=plan), Uses())

    shipped = [key.planned_digest for key in earlier if outdating.is_deployed(key, engines)]
    digest = hash_json([shipped, served, of_gate, of_package])
    settings = JobSettings(package=package, plan=plan, deployed=digest, served=served)
    yield planner.key("package", ALL, None, settings, Uses(code=("pipeline.report.triton_model",)))


def write(plan: Plan, layout: Layout) -> list[Key]:
    """Write the keys, and return those that changed."""
    ownership.refuse(ownership.in_the_way(plan, layout))  # DVC deletes a stage's outputs before it starts the stage
    changed = [key for key in plan.values() if key != layout.recorded(key.stage, key.name)]
    outdating.by_plan(plan, changed, layout)
    with_parts = {(stage, whole(name)) for stage, name in plan if "/" in name}
    kept = {layout.key(*job) for job in (*plan, *with_parts)}
    for path in {path for stage in STEPS for path in ownership.keys(layout, stage)} - kept:
        path.unlink()
    for key in changed:
        key_files.save(key, layout)
    for job in with_parts:
        key_files.list_parts(layout, *job)
    leftovers.set_aside(plan, layout)
    return changed


def _warn_of_traced(jobs: list[Key], layout: Layout, host: Host, check_dvc: bool) -> None:
    states = {name: state for key in jobs for name, state in key.traced.items()}
    if not host.frozen and (lacking := traced.not_here(states, layout.root)):
        more = f" and {len(lacking) - 1} more" * (len(lacking) > 1)
        warn(f"The code read {lacking[0]}{more}, whose folder is not on this machine. The recorded hashes are kept.")
    files = [str(traced.path_of(name, layout.root)) for name in states if name[0] != "$" and name[-1] not in "/)"]
    try:
        tracked.check_plan_deps(layout, files if check_dvc else (), host.memo)
    except SettingsError as error:
        warn(str(error))


def _check_dims(params: Params, plan: Plan, layout: Layout) -> None:
    """Where a model's axes are known already, refuse wrong `dims` before DVC removes any output."""
    for name, model in params.models.items():
        folder = layout.output("save", name)
        if not stamps.made_by(folder, plan["save", name]):
            continue
        try:
            interface = Interface.load(folder)
        except (OSError, ValueError, KeyError):
            continue  # damaged, so `save` will run again
        with _located(params, name):
            ranges.resolve(interface, model.dims)
        for engine_name, engine in params.engines.items():
            if engine.model == name:
                with _located(params, name, engine_name):
                    whole = ranges.resolve(interface, model.dims, engine.dims)
                    ranges.stated_profiles(interface, whole, engine.build.profiles)


@contextmanager
def _located(params: Params, model: str, engine: str | None = None) -> Iterator[None]:
    try:
        yield
    except BadSetting as error:
        raise params.locate(error, model, engine) from None
