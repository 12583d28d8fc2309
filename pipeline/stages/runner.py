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
from pipeline.files import replacing, write_json
from pipeline.plan import outdating, ownership, planner, preconditions, stamps, traced, tracked
from pipeline.plan import params as settings
from pipeline.plan.host import Host
from pipeline.plan.key import JobId, Key
from pipeline.plan.layout import ALL, STAGES, Layout, whole
from pipeline.plan.memo import Memo
from pipeline.stages.job import SKIPPED, Job
from pipeline.user import code

Run = Callable[[Path, str, str], None]


def layout_of(params: Path) -> Layout:
    return Layout(params.absolute().parent.resolve())


def planned_names(params: Path, stage: str, wanted: Sequence[str] = ()) -> list[str]:
    """Return the wanted jobs of the last plan, or all."""
    names = ownership.planned(layout_of(params), stage)
    if not (names or wanted):
        raise PipelineError("There is no plan yet. Run this command without --planned.")
    return _with_parts(wanted, names) or names


def _with_parts(wanted: Sequence[str], known: Sequence[str]) -> list[str]:
    return [part for name in wanted for part in [other for other in known if whole(other) == name] or [name]]


def run_planned(params: Path, stage: str, name: str) -> None:
    """Run one job as the last plan describes it, and write its output alone."""
    layout = layout_of(params)
    key = Key.recorded(layout, stage, name)
    if key is None:
        raise PipelineError(f"{layout.key(stage, name)} is not planned. Run this command without --planned.")
    try:
        _run(key, layout)
    except BadSetting as error:
        engine = name if STAGES[stage].per == "engine" else None
        raise settings.load(params).locate(error, str(key.model), engine) from error
    except PipelineError as error:
        raise type(error)(f"{key}: {error}") from error


def _run(key: Key, layout: Layout) -> None:
    layout.create_local()
    memo = Memo(layout)
    run = importlib.import_module(f"pipeline.stages.{key.stage}").run
    with FileLock(layout.local / f"{key}.lock"):
        preconditions.check(key, layout, memo)
        ownership.refuse(ownership.in_the_way([(key.stage, key.name)], layout))
        if key.stage == "report":
            run(Job(key, layout, layout.reports))
            return
        if key.model:
            outdating.by_job(key, layout)
        if key.skip:
            write_skipped(key, layout, memo)
            return
        read = _read_before(key, layout)
        try:
            with stamped(key, layout, memo, read) as folder:
                with _in_project(key, layout, memo, read):
                    run(Job(key, layout, folder))
                preconditions.check_files(key, layout, memo)
        except BaseException:
            if read.keys() - key.traced.keys():  # the fleet sends these with its next try
                replace(key, traced=key.traced | read).save(layout)
            raise
        if list(read.items()) != list(key.traced.items()):
            replace(key, traced=read).save(layout)  # DVC hashes a stage's deps after it has run
            if tracked.is_running_us():
                tracked.record_plan_again(layout)


def _read_before(key: Key, layout: Layout) -> traced.States:
    """Another machine tells from the last job of a target's engine whether it is current. So that has all reads."""
    stages = (stage for stage, spec in STAGES.items() if key.settings.made_from and spec.per != "project")
    earlier = (Key.recorded(layout, stage, key.name_in(stage)) for stage in stages if stage != key.stage)
    return {name: state for other in earlier if other for name, state in other.traced.items()}


@contextmanager
def stamped(key: Key, layout: Layout, memo: Memo, read: traced.States | None = None) -> Iterator[Path]:
    """Yield an empty folder, which is stamped and becomes the job's output if the block succeeds.

    By then, `read` holds what the job has read.
    """
    inputs = stamps.input_digests(key, layout, memo)
    memo.save()
    with replacing(layout.output(key.stage, key.name), layout.draft(str(key))) as folder:
        yield folder
        stamps.write(folder, key if read is None else replace(key, traced=read), inputs)
        stamps.link_copies(folder, [layout.output(*job) for job in key.reads()])


def write_skipped(key: Key, layout: Layout, memo: Memo) -> None:
    with stamped(key, layout, memo) as folder:
        write_json(folder / SKIPPED, {"reason": key.skip})


@contextmanager
def _in_project(key: Key, layout: Layout, memo: Memo, read: traced.States) -> Iterator[None]:
    functions = key.settings.user_code()
    learning = traced.learning(key, layout, memo, read) if functions else nullcontext()
    with code.project_context(layout.root, functions), learning:
        yield


def _why_run(key: Key, layout: Layout) -> str | None:
    """Return why a job must run, if it must, and tell the user."""
    if STAGES[key.stage].per == "project":
        return "it always runs"
    reason = stamps.why_stale(key, layout, memo := Memo(layout))
    memo.save()
    if reason and not key.skip:
        say(f"Running {key}: {reason}.")
    return reason


def run_if_stale(params: Path, stage: str, name: str) -> None:
    key = Key.recorded(layout := layout_of(params), stage, name)
    if key is None or _why_run(key, layout):
        run_planned(params, stage, name)


def run_in_subprocess(params: Path, stage: str, name: str, then: Sequence[str] = ()) -> None:
    """Run a job as DVC would, so that frameworks never meet and a crash in one is survived.

    The same process goes on to the stale ones of the stages in `then`, which saves importing a framework again.
    """
    command = [sys.executable, "-m", f"pipeline.stages.{stage}", "--params", str(params), "--planned", name]
    status = subprocess.run([*command, *(f"--then={later}" for later in then)], check=False).returncode
    if status < 0:
        raise PipelineError(
            f"{' or '.join((stage, *then))}@{name} was ended by {signal.Signals(-status).name}: a library crashed, "
            "or memory ran out. Its earlier output is untouched."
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
    layout = layout_of(params)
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
    layout = layout_of(params)
    asked = set(wanted)
    for job, key in reversed(plan.items()):
        if job in wanted:
            wanted.update(key.reads())
    keys = [key for job, key in plan.items() if job in wanted]
    _refuse_hopeless_builds(keys, layout)
    before = {key: stamps.version(layout.output(key.stage, key.name)) for key in keys}
    ran = []
    for position, key in enumerate(keys):
        job = key.stage, key.name
        if not _why_run(Key.recorded(layout, *job) or key, layout):  # a job may have added to its key
            if stamps.version(layout.output(*job)) != before[key]:
                ran.append(job)  # in the process of the job before it
            elif job in asked:
                say(f"{key} is up to date.")
            continue
        if run is not run_in_subprocess:
            run(params, *job)
        elif key.skip:
            run_planned(params, *job)
        else:
            run_in_subprocess(params, *job, then=_with_the_same_model(key, keys[position + 1 :]))
        ran.append(job)
    return ran


def _refuse_hopeless_builds(keys: Sequence[Key], layout: Layout) -> None:
    """Fail before the export and the calibration, if this machine cannot build what they are for."""
    host = Host(Memo(layout))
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


def _with_the_same_model(key: Key, later: Sequence[Key]) -> list[str]:
    """Return the stages right after a model's job that load the same model."""

    def loads_it(other: Key) -> bool:
        return STAGES[other.stage].per == "model" and other.name == key.name and other.settings.source is not None

    return [other.stage for other in itertools.takewhile(loads_it, later)] if loads_it(key) else []


def _names(params: settings.Params, stage: str, names: Sequence[str]) -> Sequence[str]:
    per = STAGES[stage].per
    known = {"model": list(params.models), "engine": list(params.engines), "project": [ALL]}[per]
    for name in (names := _with_parts(names, known)):
        if name not in known:
            hint = "It takes no names." if per == "project" else suggest(name, known)
            raise SettingsError(f"`{stage}` runs once per {per}, and there is no {per} '{name}'. {hint}")
    return names or known
