"""Run one job, in the same way for every driver."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from pipeline.dependencies.tracer import Trace
from pipeline.errors import PipelineError
from pipeline.files import replacing, write_json
from pipeline.user import code, seeds
from pipeline.workflow import stamps, traced
from pipeline.workflow.declarations import STEPS
from pipeline.workflow.key import JobId, Key
from pipeline.workflow.workspace import Workspace


def in_order(plan: Mapping[JobId, Key], wanted: Collection[JobId]) -> list[Key]:
    """Return the wanted jobs and all that they read, in an order that they can run in."""
    needed = set(wanted)
    for job, key in reversed(list(plan.items())):
        if job in needed:
            needed.update(key.reads())
    return [key for job, key in plan.items() if job in needed]


def run(key: Key, workspace: Workspace, read: traced.States | None = None) -> Trace | None:
    """Write a job's output. With `read`, trace the user's code, and add to that what it reads, even if it fails."""
    with stamped(key, workspace, read) as folder:
        if key.skip:
            write_json(folder / stamps.SKIPPED, {"reason": key.skip})
            return None
        from pipeline.workflow.job import Job  # a job that is skipped or current need not wait for NumPy and ONNX

        work, functions = importlib.import_module(STEPS[key.stage].work), key.settings.user_code()
        learning = traced.learning(key, workspace, read) if read is not None and functions else nullcontext()
        with code.project_context(workspace.root, functions), learning as trace:
            seeds.seed()
            work.run(Job(key, workspace, folder))
        check_files(key, workspace)
        return trace


@contextmanager
def stamped(key: Key, workspace: Workspace, read: traced.States | None = None) -> Iterator[Path]:
    """Yield an empty folder, which is stamped and becomes the job's output if the block succeeds.

    By then, `read` holds what the job has read.
    """
    inputs = stamps.input_digests(key, workspace)
    workspace.memo.save()
    with replacing(workspace.output(key.stage, key.name), workspace.draft(str(key))) as folder:
        yield folder
        stamps.write(folder, key if read is None else replace(key, traced=read), inputs)
        stamps.link_copies(folder, [workspace.output(*job) for job in key.reads()])


def check_files(key: Key, workspace: Workspace) -> None:
    """An output that was made from other files than its key names would be handed out again under that key."""
    for name, digest in key.files.items():
        if not (path := workspace.root / name).exists() or workspace.memo.digest(path, as_code=True) != digest:
            raise PipelineError(f"{name} has changed since the plan was made. {workspace.replan}")
