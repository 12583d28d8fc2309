"""Run one planned job, or bring a stage up to date without DVC."""

from __future__ import annotations

import importlib
import itertools
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.console import say
from pipeline.errors import BadSetting, PipelineError, SettingsError, suggest
from pipeline.project import key_files, outdating, ownership, planner, preconditions, tracked
from pipeline.project import params as settings
from pipeline.project.layout import Layout, whole
from pipeline.workflow import running, stamps, traced
from pipeline.workflow.declarations import ALL, STEPS
from pipeline.workflow.host import Host
from pipeline.workflow.key import JobId, Key

Run = Callable[[Path, str, str], None]


def planned_names(params: Path, stage: str, wanted: Sequence[str] = ()) -> list[str]:
    """Return the wanted jobs of the last plan, or all."""
    names = key_files.planned(Layout.of(params), stage)
    if not (names or wanted):
        raise PipelineError("There is no plan yet. Run this command without --planned.")
    return _with_parts(wanted, names) or names


def _with_parts(wanted: Sequence[str], known: Sequence[str]) -> list[str]:
    return [part for name in wanted for part in [other for other in known if whole(other) == name] or [name]]


def run_planned(params: Path, stage: str, name: str) -> None:
    """Run one job as the last plan describes it, and write its output alone."""
    layout = Layout.of(params)
    key = layout.recorded(stage, name)
    if key is None:
        raise PipelineError(f"{layout.key(stage, name)} is not planned. Run this command without --planned.")
    try:
        _run(key, layout)
    except BadSetting as error:
        engine = name if STEPS[stage].per == "engine" else None
        raise settings.load(params).locate(error, str(key.model), engine) from error
    except PipelineError as error:
        raise type(error)(f"{key}: {error}") from error


def _run(key: Key, layout: Layout) -> None:
    layout.create_local()
    with FileLock(layout.local / f"{key}.lock"):
        preconditions.check(key, layout)
        ownership.refuse(ownership.in_the_way([(key.stage, key.name)], layout))
        if not key.model:
            _run_for_the_project(key, layout)
            return
        outdating.by_job(key, layout)
        read = _read_before(key, layout)
        try:
            trace = running.run(key, layout, None if key.skip else read)
        except BaseException:
            if read.keys() - key.traced.keys():  # the fleet sends these with its next try
                key_files.save(replace(key, traced=key.traced | read), layout)
            raise
        if trace:
            traced.warn_of_the_rest(trace, key)
        if not key.skip and list(read.items()) != list(key.traced.items()):
            key_files.save(replace(key, traced=read), layout)  # DVC hashes a stage's deps after it has run
            if tracked.is_running_us():
                tracked.record_plan_again(layout)


def _run_for_the_project(key: Key, layout: Layout) -> None:
    work = importlib.import_module(STEPS[key.stage].work)
    with nullcontext(layout.reports) if key.stage == "report" else running.stamped(key, layout) as folder:
        work.run(key, layout, folder)


def _read_before(key: Key, layout: Layout) -> traced.States:
    """Another machine tells from the last job of a target's engine whether it is current. So that has all reads."""
    stages = (stage for stage, spec in STEPS.items() if key.settings.made_from and spec.per != "project")
    earlier = (layout.recorded(stage, key.name_in(stage)) for stage in stages if stage != key.stage)
    return {name: state for other in earlier if other for name, state in other.traced.items()}


def _why_run(key: Key, layout: Layout) -> str | None:
    """Return why a job must run, if it must, and tell the user."""
    if STEPS[key.stage].per == "project":
        return "it always runs"
    reason = stamps.why_stale(key, layout)
    layout.memo.save()
    if reason and not key.skip:
        say(f"Running {key}: {reason}.")
    return reason


def run_if_stale(params: Path, stage: str, name: str) -> None:
    key = (layout := Layout.of(params)).recorded(stage, name)
    if key is None or _why_run(key, layout):
        run_planned(params, stage, name)


def run_in_subprocess(params: Path, stage: str, name: str, then: Sequence[Key] = ()) -> None:
    """Run a job as DVC would, so that frameworks never meet and a crash in one is survived.

    The same process goes on to the stale ones of the jobs in `then`, which saves importing their libraries again.
    """
    command = [sys.executable, "-m", f"pipeline.stages.{stage}", "--params", str(params), "--planned", name]
    status = subprocess.run([*command, *(f"--then={later}" for later in then)], check=False).returncode
    if status < 0:
        raise PipelineError(
            f"{' or '.join([f'{stage}@{name}', *map(str, then)])} was ended by {signal.Signals(-status).name}: "
            "a library crashed, or memory ran out. Its earlier output is untouched."
        )
    if status:
        sys.exit(status)


def update(
    params: Path, stage: str, names: Sequence[str] = (), run: Run = run_in_subprocess, exclusive: bool = True
) -> list[JobId]:
    """Plan, and run whatever is stale of a stage's jobs and of those before them. Return the jobs that ran.

    Runs that share no stale job may work side by side, without `exclusive`.
    """
    loaded = settings.load(params)
    wanted = {(stage, name) for name in _names(loaded, stage, names)}
    layout = Layout.of(params)
    plan = planner.make(loaded)
    with alone(layout) if exclusive else nullcontext():
        planner.write(plan, layout)
        return _run_stale(params, plan, wanted, run)


@contextmanager
def alone(layout: Layout) -> Iterator[None]:
    """Wait for another run in this project, which could replace an output while it is read."""
    layout.create_local()
    lock = FileLock(layout.local / "run.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say("Waiting for another run in this project.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _run_stale(params: Path, plan: planner.Plan, wanted: set[JobId], run: Run) -> list[JobId]:
    layout = Layout.of(params)
    keys = running.in_order(plan, wanted)
    _refuse_hopeless_builds(keys, layout)
    before = {key: stamps.version(layout.output(key.stage, key.name)) for key in keys}
    ran = []
    for position, key in enumerate(keys):
        job = key.stage, key.name
        if not _why_run(layout.recorded(*job) or key, layout):  # a job may have added to its key
            if stamps.version(layout.output(*job)) != before[key]:
                ran.append(job)  # in the process of the job before it
            elif job in wanted:
                say(f"{key} is up to date.")
            continue
        if run is not run_in_subprocess:
            run(params, *job)
        elif key.skip:
            run_planned(params, *job)
        else:
            run_in_subprocess(params, *job, then=_sharing_a_process(key, keys[position + 1 :]))
        ran.append(job)
    return ran


def _refuse_hopeless_builds(keys: Sequence[Key], layout: Layout) -> None:
    """Fail before the export and the calibration, if this machine cannot build what they are for."""
    host = Host(layout.memo)
    for key in keys:
        if (
            key.stage == "build"
            and not key.settings.target
            and not stamps.made_by(layout.output("build", key.name), key)
        ):
            try:
                preconditions.check_host(key, host)
            except PipelineError as error:
                raise PipelineError(f"{key}: {error}") from None


def _sharing_a_process(key: Key, later: Sequence[Key]) -> list[Key]:
    """Return the jobs right after one that need the same libraries: the same model's framework, or none at all."""

    def fits(other: Key) -> bool:
        has_a_framework = bool(other.settings.source)
        is_alike = other.skip or has_a_framework == bool(key.settings.source)
        return bool(is_alike) and other.model == key.model and other.stage != "benchmark"  # which ends an engine

    jobs = list(itertools.takewhile(fits, later)) if key.model else []
    engines = [job.name for job in (key, *jobs) if STEPS[job.stage].per == "engine"]
    return [job for job in jobs if STEPS[job.stage].per == "model" or job.name == engines[0]]


def _names(params: settings.Params, stage: str, names: Sequence[str]) -> Sequence[str]:
    per = STEPS[stage].per
    known = {"model": list(params.models), "engine": list(params.engines), "project": [ALL]}[per]
    for name in (names := _with_parts(names, known)):
        if name not in known:
            hint = "It takes no names." if per == "project" else suggest(name, known)
            raise SettingsError(f"`{stage}` runs once per {per}, and there is no {per} '{name}'. {hint}")
    return names or known
