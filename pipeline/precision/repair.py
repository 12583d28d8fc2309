"""Score variants of a converted graph against the budget, for the search."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import onnx_ir as ir
from rich.progress import Progress

from pipeline.checks.judge import Findings, Judge, Run
from pipeline.graph import cpu
from pipeline.precision import search

Opener = Callable[[ir.Model], AbstractContextManager[Run]]  # runs a graph, which it may use up
Variant = Callable[[frozenset[str]], ir.Model]  # the graph with some nodes lifted


@contextmanager
def on_cpu(model: ir.Model) -> Iterator[Run]:
    yield cpu.faithful_runner(model)


class Trials:
    """The first trial is always made. It finds the worst batches, which later ones run first."""

    def __init__(self, variant: Variant, opener: Opener, judge: Judge, seconds: float, bar: Progress, title: str):
        self._variant, self._open, self._judge = variant, opener, judge
        self._bar, self._task = bar, bar.add_task(title, total=search.MOST_TRIALS)
        self._end = time.monotonic() + seconds
        self.count = 0
        self.errors: dict[frozenset[str], float | None] = {}  # of the trials that ran on every batch

    def _try(self, lifted: frozenset[str], judge: Judge, give_up_at: float = math.inf) -> Findings:
        if self.count and time.monotonic() > self._end:
            raise search.OutOfTime
        with self._open(self._variant(lifted)) as run:
            findings = judge.score(run, give_up_at)
        self.count += 1
        self._bar.update(self._task, completed=self.count)
        return findings

    def load(self, lifted: frozenset[str], give_up_at: float = math.inf) -> float:
        findings, reference = self._try(lifted, self._judge, give_up_at), self._judge.reference
        if findings.load <= give_up_at:
            self.errors[lifted] = findings.error if math.isfinite(findings.load) else None
        if self.count == 1:
            loads = dict(zip(reference.numbers, findings.batch_loads, strict=False))  # a crash cuts them short
            self._judge = self._judge.on(
                reference.only(sorted(reference.numbers, key=lambda n: -loads.get(n, math.inf)))
            )
        return findings.load

    def harm(self, lifted: frozenset[str]) -> float:
        reference = self._judge.reference
        return max(
            self._try(lifted, self._judge.on(reference.only(reference.numbers[:1]))).batch_loads, default=math.inf
        )

    def finish(self) -> None:
        self._bar.update(self._task, total=self.count)
