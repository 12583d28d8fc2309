"""Run one planned job, or bring a stage up to date without DVC."""

from __future__ import annotations

import importlib
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.console import say
from pipeline.errors import BadSetting, PipelineError, SettingsError, suggest
from pipeline.files import cache_folder, replacing, write_json
from pipeline.plan import params as settings
from pipeline.plan import planner, preconditions, stamps
from pipeline.plan.key import JobId, Key
from pipeline.plan.layout import ALL, STAGES, Layout
from pipeline.plan.memo import Memo
from pipeline.report import publish
from pipeline.stages.job import SKIPPED, Job
from pipeline.user import code, probes, watch

Run = Callable[[Path, str, str], None]


def layout_of(params: Path) -> Layout:
    return Layout(params.absolute().parent.resolve())


def planned_names(params: Path, stage: str) -> list[str]:
    names = sorted(path.stem for path in (layout_of(params).keys / stage).glob("*.json"))
    if not names:
        raise PipelineError("There is no plan yet. Run this command without --planned.")
    return names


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
        if key.stage == "report":
            run(Job(key, layout, layout.metrics.parent))
            return
        if key.model:
            publish.outdate(layout.metrics, layout.package)
        if key.skip:
            write_skipped(key, layout, memo)
            return
        with stamped(key, layout, memo) as folder:
            with _in_project(key, layout):
                run(Job(key, layout, folder))
            preconditions.check_files(key, layout, memo)


@contextmanager
def stamped(key: Key, layout: Layout, memo: Memo) -> Iterator[Path]:
    """Yield an empty folder, which is stamped and becomes the job's output if the block succeeds."""
    inputs = stamps.input_digests(key, layout, memo)
    memo.save()
    with replacing(layout.output(key.stage, key.name), layout.draft(str(key))) as folder:
        yield folder
        stamps.write(folder, key, inputs)


def write_skipped(key: Key, layout: Layout, memo: Memo) -> None:
    with stamped(key, layout, memo) as folder:
        write_json(folder / SKIPPED, {"reason": key.skip})


@contextmanager
def _in_project(key: Key, layout: Layout) -> Iterator[None]:
    settings = key.settings
    with code.project_context(layout.root, functions := settings.user_code()):
        if functions:
            ours = [layout.artifacts, layout.keys, cache_folder().absolute()]
            pinned = bool(settings.source and settings.source.revision)
            setting = ("deps",) if settings.source else ("validate", "deps")
            with watch.watching(layout.root, key.files, ours, pinned, setting), probes.recording(layout.root):
                yield
        else:
            yield


def run_in_subprocess(params: Path, stage: str, name: str) -> None:
    """Run a job as DVC would, so that frameworks never meet and a crash in one is survived."""
    command = [sys.executable, "-m", f"pipeline.stages.{stage}", "--params", str(params), "--planned", name]
    status = subprocess.run(command, check=False).returncode
    if status < 0:
        raise PipelineError(
            f"{stage}@{name} was ended by {signal.Signals(-status).name}: a library crashed, or memory ran out. "
            "Its earlier output is untouched."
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
    ran = []
    for job, key in plan.items():
        if job not in wanted:
            continue
        memo = Memo(layout)
        reason = "it always runs" if STAGES[key.stage].per == "project" else stamps.why_stale(key, layout, memo)
        memo.save()
        if reason:
            if not key.skip and key.name != ALL:
                say(f"Running {key}: {reason}.")
            run(params, *job)
            ran.append(job)
        elif job in asked:
            say(f"{key} is up to date.")
    return ran


def _names(params: settings.Params, stage: str, names: Sequence[str]) -> Sequence[str]:
    per = STAGES[stage].per
    known = {"model": list(params.models), "engine": list(params.engines), "project": [ALL]}[per]
    for name in names:
        if name not in known:
            hint = "It takes no names." if per == "project" else suggest(name, known)
            raise SettingsError(f"`{stage}` runs once per {per}, and there is no {per} '{name}'. {hint}")
    return names or known
