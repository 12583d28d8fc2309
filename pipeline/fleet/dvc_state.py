"""DVC's side of a fleet: its graph and commands, its cache, and dvc.lock."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dvc.exceptions import DvcException
from dvc.repo import lock_repo

from pipeline.errors import PipelineError
from pipeline.project import tracked
from pipeline.project.layout import Layout
from pipeline.user import modules
from pipeline.workflow.declarations import STEPS
from pipeline.workflow.key import JobId


class DvcState:
    def __init__(self, repo: Any, layout: Layout) -> None:
        self._repo, self._graph = repo, repo.index.graph
        named = tracked.stages_of(repo, layout)
        self._plan = named.get("plan")
        jobs = {tracked.job_of(title): stage for title, stage in named.items()}
        self._stages = {job: stage for job, stage in jobs.items() if job and STEPS[job[0]].per != "project"}
        self._unlocked: list[Any] = []

    def before_plan(self) -> list[str]:
        """Return the user's own stages that `plan` depends on, such as training."""
        earlier = self._graph.successors(self._plan) if self._plan else ()
        return [f"{stage.path}:{stage.name}" for stage in earlier if stage.cmd]

    def params_file(self) -> Path | None:
        """Return the file that DVC's `plan` reads, where its command spells one out."""
        found = self._plan and re.search(r"""--params[ =]+(["']?)(.+?)\1(?: |$)""", str(self._plan.cmd))
        return Path(self._plan.wdir, found[2]) if self._plan and found else None

    def has(self, job: JobId) -> bool:
        """Whether dvc.yaml has a stage for this job of a model or an engine."""
        return job in self._stages

    def commands(self, job: JobId) -> tuple[str, ...]:
        command = self._stages[job].cmd
        return tuple(command if isinstance(command, list) else command.splitlines())

    def is_frozen(self, job: JobId) -> bool:
        return bool(self._stages[job].frozen)

    def is_recorded(self, job: JobId) -> bool:
        return not self._stages[job].changed()

    def restore(self, job: JobId) -> bool:
        """Check a job's output out of DVC's cache, if it has run with these inputs before."""
        stage = self._stages[job]
        try:
            stage.remove_outs()  # as `dvc repro` does; a checkout would ask before replacing them
            self._repo.stage_cache.restore(stage)
        except DvcException:
            return False
        return True

    def add(self, job: JobId) -> None:
        """Put a finished job in the cache and the run cache. dvc.lock, which is slow to write, follows at the end."""
        stage = self._stages[job]
        stage.save()
        stage.commit()
        self._unlocked.append(stage)

    def write_lock(self) -> None:
        if self._unlocked:
            self._unlocked[0].dvcfile.dump_stages(self._unlocked, update_pipeline=False)


@contextmanager
def opened(layout: Layout) -> Iterator[DvcState]:
    """Hold the repository's lock, as `dvc repro` does. However the block ends, what has finished is recorded."""
    top = modules.repository(layout.root)
    if not (layout.root / "dvc.yaml").is_file() or not (top / ".dvc").is_dir():
        raise PipelineError(f"{layout.root} has no DVC pipeline. `trt-pipeline init DIR` creates one.")
    with tracked.repository(top) as repo, lock_repo(repo), repo.scm_context(quiet=True):
        state = DvcState(repo, layout)
        try:
            yield state
        finally:
            state.write_lock()
