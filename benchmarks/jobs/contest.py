"""What a job is, and how it is timed."""

from __future__ import annotations

import contextlib
import functools
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from pipeline import backends
from pipeline.runtime import Manifest
from pipeline.tasks.serving import Task, folders_of

GPU = "cuda"
Call = Callable[[], Any]
_ROUNDS, _SECONDS = 7, 2.0
_START = """
import ast, sys, time
import PIL.JpegImagePlugin, cuda.bindings.driver, tokenizers
import {backend}
from pipeline import tasks
from pipeline.tasks import serving
{imports}
start = time.perf_counter()
with tasks.load(sys.argv[1]) as task:
    task.predict([ast.literal_eval(sys.argv[2])], max_new_tokens=4)
    print(time.perf_counter() - start)
"""


@dataclass
class Job:
    name: str
    count: int  # of the samples in one call
    ours: Callable[[Task], Any]
    peers: Mapping[str, Mapping[Any, Call]]  # each with a call for each batch size. The first is the library
    check: Callable[[Any, Any], dict[str, float]]  # takes our answers and a peer's, and says if they `agree`
    parts: Callable[[Task], Mapping[str, Call]] = field(default=lambda _: {})  # what comes before the engine, alone


def seconds(call: Call, rounds: int = _ROUNDS) -> float:
    """Return the median of several rounds. A slow call gets three."""
    times: list[float] = []
    while len(times) < rounds and (len(times) < 3 or sum(times) < _SECONDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def engine_seconds(task: Task, call: Call) -> float:
    """Return the GPU's time for the batches that a call runs."""
    shapes: list[tuple[Any, Any]] = []

    def noted(engine: Any, real: Any, own: Any) -> Any:
        shapes.append((engine, own.shapes))
        return real(own)

    with contextlib.ExitStack() as patches:
        for engine in task.engines:
            pool = engine._implementation.executor.contexts  # type: ignore[union-attr]
            patches.enter_context(
                mock.patch.object(pool, "context_for", functools.partial(noted, engine, pool.context_for))
            )
        call()
    total = 0.0
    for (engine, own), count in Counter(shapes).items():
        feed = {t.name: t.zeros(shape) for t, shape in zip(engine.manifest.inputs, own, strict=True)}
        total += count * engine.device_time(feed, 10) / 1e3
    return total


def start_seconds(folder: Path, sample: Any, imports: str) -> float:
    """Return the time from `load` to the first answer, in a new process."""
    backend = backends.named(Manifest.load(folders_of(folder)[0]).backend).module
    command = [sys.executable, "-c", _START.format(imports=imports, backend=backend), str(folder), repr(sample)]
    return round(float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1]), 2)


def rows(job: Job, task: Task) -> Iterable[dict[str, Any]]:
    """Yield a row for each peer at its best batch size. Rates are samples a second."""
    start = time.perf_counter()
    answers = job.ours(task)
    first, ours = time.perf_counter() - start, seconds(lambda: job.ours(task))
    limits = {name: seconds(call, 5) for name, call in job.parts(task).items()}
    limits["engine"] = engine_seconds(task, lambda: job.ours(task))
    for peer, calls in job.peers.items():
        best = min(calls, key=lambda size: seconds(calls[size], 1)) if len(calls) > 1 else next(iter(calls))
        theirs = seconds(calls[best])
        yield {
            "job": job.name,
            "peer": peer,
            "ours": round(job.count / ours, 1),
            "theirs": round(job.count / theirs, 1),
            "ratio": round(theirs / ours, 2),
            "share_of_limit": round(max(limits.values()) / ours, 2),
            "limits": {name: round(job.count / own, 1) for name, own in limits.items()},
            "first_pass": round(job.count / first, 1),
            "peer_batch": best,
            "answers": job.check(answers, calls[best]()),
        }


def agreement(found: dict[str, float], holds: bool) -> dict[str, float]:
    return {"agree": bool(holds), **{name: round(float(value), 5) for name, value in found.items()}}
