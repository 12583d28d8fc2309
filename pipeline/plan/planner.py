"""Make the plan: check the settings, and write one key per job. A fault leaves the last plan as it was."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pipeline.console import warn
from pipeline.data import ranges
from pipeline.data.interface import Interface
from pipeline.errors import BadSetting, SettingsError
from pipeline.plan import baseline, leftovers, outdating, ownership, rules, stamps, targets, traced, tracked
from pipeline.plan.dependencies import Dependencies, Finder
from pipeline.plan.host import Description, Host, RemoteHost
from pipeline.plan.key import JobId, Key, list_parts
from pipeline.plan.keys import Keys, Uses
from pipeline.plan.layout import STAGES, Layout, whole
from pipeline.plan.memo import Memo
from pipeline.plan.params import Params

Plan = dict[JobId, Key]


def make(
    params: Params, check_dvc: bool = False, remember: bool = True, workers: Mapping[str, Description] | None = None
) -> Plan:
    """Return every job's key, in an order that they can run in. Without `remember`, no file is written.

    `workers` describes, by target, the machines that will make the engines which this one cannot.
    """
    layout = Layout(params.root)
    memo = Memo(layout)
    host = Host(memo)
    finder, keys = Finder(layout.root, memo, host.libraries), Keys(params, layout, host)
    needs: dict[tuple[str, str | None, str], Dependencies] = {}
    for name, model in params.models.items():
        with _located(params, name):
            needs[name, None, "model"] = finder.of_model(model)
    for name, engine in params.engines.items():
        with _located(params, engine.model, name):
            needs[engine.model, name, "validate"] = finder.of_tolerances(engine.tolerances)
            needs[engine.model, name, "build"] = finder.of_build(engine)
    if check_dvc:
        tracked.check_plan_deps(layout, {path for found in needs.values() for path in found.paths}, memo)
    hashed = {}
    for owner, found in needs.items():
        with _located(params, *owner[:2]):
            hashed[owner] = Uses(finder.digests(found), frozenset(found.libraries))
    for name, model in params.models.items():
        with _located(params, name):
            rules.check_files(model, layout.root)

    jobs = [key for name in params.models for key in keys.of_model(name, hashed[name, None, "model"])]
    kept = targets.Kept(layout)
    for name, engine in params.engines.items():
        with _located(params, engine.model, name):
            own = [hashed[engine.model, name, stage] for stage in ("validate", "build")]
            worker = (workers or {}).get(engine.target or "")
            maker = Keys(params, layout, RemoteHost(memo, worker)) if worker else keys
            planned = maker.of_engine(name, hashed[engine.model, None, "model"], *own)
            if not engine.target:
                jobs += planned
                continue
            gpu = params.targets[engine.target].gpu
            made_from = targets.fingerprint(engine, gpu, jobs, [uses.files for uses in own])
            if worker or targets.is_here(gpu, host.gpu):
                jobs += targets.claimed(planned, gpu, made_from)
            else:
                reason = f"it is for {gpu}, where it has not been built from these settings and inputs"
                jobs += kept.keys(name, made_from, keys.traced_now) or keys.skipped(name, reason)
    plan = {(key.stage, key.name): key for key in [*jobs, *keys.of_project(jobs, baseline.of_gate(params))]}
    _warn_of_traced(jobs, layout, host, check_dvc)
    _check_dims(params, plan, layout)
    if remember:
        memo.save()
    return plan


def write(plan: Plan, layout: Layout) -> list[Key]:
    """Write the keys, and return those that changed."""
    ownership.refuse(ownership.in_the_way(plan, layout))  # DVC deletes a stage's outputs before it starts the stage
    changed = [key for key in plan.values() if key != Key.recorded(layout, key.stage, key.name)]
    outdating.by_plan(plan, changed, layout)
    with_parts = {(stage, whole(name)) for stage, name in plan if "/" in name}
    kept = {layout.key(*job) for job in (*plan, *with_parts)}
    for path in {path for stage in STAGES for path in ownership.keys(layout, stage)} - kept:
        path.unlink()
    for key in changed:
        key.save(layout)
    for job in with_parts:
        list_parts(layout, *job)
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
