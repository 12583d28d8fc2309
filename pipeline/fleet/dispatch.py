"""Hand each stale job to Ray once those that it reads are done."""

from __future__ import annotations

import graphlib
import shutil
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from pipeline import backends
from pipeline.config.release import Target
from pipeline.files import hash_json
from pipeline.fleet import cluster, transfer, worker
from pipeline.fleet.dvc_state import DvcState
from pipeline.fleet.progress import ProgressTable
from pipeline.project import key_files, outdating
from pipeline.project.layout import Layout
from pipeline.project.params import Params
from pipeline.project.planner import Plan
from pipeline.workflow import running, stamps, traced
from pipeline.workflow.key import JobId, Key

_RETRIES = 3
_SHARED_GPU = 0.125  # eight engines may be checked on one GPU at once
_SEEN_GPU = 0.001


def gpu_share(key: Key) -> float:
    """Return how much of a GPU a job gets. Whatever times kernels has one to itself, as TensorRT's builder does."""
    if not key.gpu:
        return _SEEN_GPU if key.settings.target else 0  # a target's stage checks the GPU's name
    build = key.settings.build
    tunes = build and (build.build.tune or backends.named(build.backend).times_tactics)
    return 1 if key.stage == "benchmark" or tunes else _SHARED_GPU


def likeness(plan: Plan, job: JobId) -> str:
    """Return a hash that is equal for jobs whose outputs are, such as one conversion for several targets."""
    key = plan[job]
    if key.stage not in ("cases", "precision") or key.gpu:
        return key.planned_digest
    unnamed = replace(key.with_settings(target=None), name="")
    return hash_json([unnamed.planned_digest, [likeness(plan, read) for read in key.reads()]])


@dataclass
class _Task:
    job: JobId
    nodes: list[str]


class Dispatch:
    def __init__(
        self, ray: Any, nodes: cluster.Nodes, dvc: DvcState, params: Params, plan: Plan, progress: ProgressTable
    ) -> None:
        self._ray, self._nodes, self._dvc, self._progress = ray, nodes, dvc, progress
        self._params, self._plan, self._layout = params, plan, Layout(params.root)
        self._transfer = transfer.Transfer(ray, params, plan, nodes.local)
        self._left = dict.fromkeys(job for job in plan if dvc.has(job))
        self._order = graphlib.TopologicalSorter({job: plan[job].reads() for job in self._left})
        self._likeness = {job: likeness(plan, job) for job in self._left}
        self._task = ray.remote(max_calls=0)(worker.run)  # only its children use the GPU, so it can be used again
        self._waiting: deque[JobId] = deque()
        self._running: dict[Any, _Task] = {}
        self._made: dict[str, JobId] = {}  # by likeness
        self._unserved: dict[JobId, float] = {}  # since when
        self._sent_again: dict[JobId, set[str]] = {}  # what a worker lacked on earlier tries
        self.faults: dict[JobId, str] = {}

    def run(self, most: int | None, patience: float) -> None:
        self._order.prepare()
        try:
            while (ready := self._order.get_ready()) or self._waiting or self._running:
                for job in ready:
                    self._consider(job)
                self._submit(most, patience)
                if not ready:
                    self._collect()
        finally:
            self._layout.memo.save()
            for reference in self._running:
                self._ray.cancel(reference)

    def _consider(self, job: JobId) -> None:
        """Finish a job that needs no worker, and queue any other."""
        key = self._plan[job]
        if self._dvc.is_frozen(job):
            self._done(job, None, record=False)
        elif not stamps.why_stale(key, self._layout):
            self._done(job, None, record=not self._dvc.is_recorded(job))
        else:
            outdating.by_job(key, self._layout)
            if self._dvc.restore(job) and not stamps.why_stale(key, self._layout):
                self._done(job, "restored")
            elif key.skip:
                running.run(key, self._layout)
                self._done(job, None)
            else:
                self._waiting.append(job)

    def _target(self, key: Key) -> Target | None:
        name = self._params.engines[key.name].target if key.settings.target else None
        return self._params.targets[name] if name else None

    def _submit(self, most: int | None, patience: float) -> None:
        for _ in range(len(self._waiting)):
            job = self._waiting.popleft()
            key, like = self._plan[job], self._likeness[job]
            able = self._nodes.able(key, self._target(key))
            busy = any(self._likeness[task.job] == like for task in self._running.values())
            if twin := self._made.get(like):
                with running.stamped(self._learn(job, self._plan[twin].traced), self._layout) as folder:
                    shutil.copytree(
                        self._layout.output(*twin), folder, copy_function=shutil.copyfile, dirs_exist_ok=True
                    )
                self._done(job, f"copied from {twin[1]}")
            elif not able and time.monotonic() - self._unserved.setdefault(job, time.monotonic()) >= patience:
                self._fail(job, _unserved(key, self._target(key)))
            elif not able or busy or len(self._running) == most:
                self._waiting.append(job)
            else:
                self._start(key, able)

    def _start(self, key: Key, nodes: list[str]) -> None:
        job, share = (key.stage, key.name), gpu_share(key)
        task = self._task.options(
            name=str(key),
            num_cpus=1,
            num_gpus=share,
            resources=cluster.resources_of(self._target(key)),
            max_retries=_RETRIES,
            retry_exceptions=[worker.Killed],
            **cluster.on_nodes(nodes),
        )
        request = self._transfer.request(key, self._dvc.commands(job), sees_gpu=bool(share))
        self._running[task.remote(request, *self._transfer.inputs(key))] = _Task(job, nodes)
        self._unserved.pop(job, None)
        self._progress.started(key)

    def _collect(self) -> None:
        if not self._running:
            time.sleep(0.2 * bool(self._waiting))
        finished, _ = self._ray.wait(list(self._running), timeout=1) if self._running else ([], [])
        for reference in finished:
            self._land(self._running.pop(reference).job, reference)
        self._transfer.keep_for(self._plan[job] for job in self._left)
        self._nodes.refresh()
        for reference, task in list(self._running.items()):
            key = self._plan[task.job]
            if not set(task.nodes) & set(self._nodes.able(key, self._target(key))):  # Ray would wait for them for ever
                self._ray.cancel(reference)
                self._waiting.append(self._running.pop(reference).job)

    def _land(self, job: JobId, reference: Any) -> None:
        try:
            result = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            self._fail(job, str(getattr(error, "cause", error)).strip().splitlines()[0])
            return
        sent, here = self._plan[job].traced, traced.now(result.traced, self._layout)
        if unlike := [name for name, state in result.traced.items() if here[name] != state]:
            if set(unlike) <= self._sent_again.setdefault(job, set()):
                problem = f"the code reads {', '.join(unlike)}, and a worker's differs from this machine's"
                self._fail(job, f"{problem}. Use a path relative to params.yaml, and list it in `deps`.")
            else:
                self._sent_again[job].update(unlike)
                self._learn(job, sent | here)
                self._waiting.append(job)
            return
        if result.output is None:
            earlier, _, reason = result.log.rpartition("error: ")
            self._progress.log(earlier)
            self._fail(job, reason.strip().removeprefix(f"{self._plan[job]}: "))
            return
        self._transfer.land(self._learn(job, result.traced), result.output)
        self._progress.log(result.log)
        self._done(job, "ran")

    def _learn(self, job: JobId, read: traced.States) -> Key:
        """Put what a job reads in its key. A worker's copy of the project then has that too."""
        key = self._plan[job] = replace(self._plan[job], traced=read)
        key_files.save(key, self._layout)
        return key

    def _done(self, job: JobId, how: str | None, record: bool = True) -> None:
        if record:
            self._dvc.add(job)
        self._made[self._likeness[job]] = job
        del self._left[job]
        self._order.done(job)
        self._progress.finished(self._plan[job], how)

    def _fail(self, job: JobId, reason: str) -> None:
        """The jobs after this one never become ready, and all others go on."""
        self.faults[job] = reason
        self._progress.failed(self._plan[job], reason)


def _unserved(key: Key, target: Target | None) -> str:
    gpu = key.gpu.name if key.gpu else key.settings.target
    needs = [f"{gpu}, counted by Ray as a GPU"] * bool(gpu) + list(cluster.resources_of(target))
    needs += [f"{name} {version or ''}".strip() for name, version in key.libraries.items()]
    return f"no worker has all that it needs: {', '.join(needs)}. Add one, or fetch its output with `dvc pull`."
