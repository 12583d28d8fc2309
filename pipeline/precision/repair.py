"""Score variants of a converted graph against the tolerance, for the search."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import onnx_ir as ir
from rich.progress import Progress

from pipeline.checks.comparator import Comparator, Run
from pipeline.checks.findings import Findings
from pipeline.graph import cpu
from pipeline.precision import search

Opener = Callable[[ir.Model], AbstractContextManager[Run]]  # runs a graph, which it may use up
Variant = Callable[[frozenset[str]], ir.Model]  # the graph with some nodes kept in higher precision


@contextmanager
def on_cpu(model: ir.Model) -> Iterator[Run]:
    yield cpu.faithful_runner(model)


class ScoredTrials:
    """The first trial is always made. It finds the worst batches, which later ones run first."""

    def __init__(
        self, variant: Variant, opener: Opener, comparator: Comparator, seconds: float, bar: Progress, title: str
    ):
        self._variant, self._open, self._comparator = variant, opener, comparator
        self._bar, self._task = bar, bar.add_task(title, total=search.MOST_TRIALS)
        self._end = time.monotonic() + seconds
        self.count = 0
        self.errors: dict[frozenset[str], float | None] = {}  # of the trials that ran on every batch

    def _try(self, kept: frozenset[str], comparator: Comparator, give_up_at: float = math.inf) -> Findings:
        if self.count and time.monotonic() > self._end:
            raise search.OutOfTime
        with self._open(self._variant(kept)) as run:
            findings = comparator.score(run, give_up_at)
        self.count += 1
        self._bar.update(self._task, completed=self.count)
        return findings

    def usage(self, kept: frozenset[str], give_up_at: float = math.inf) -> float:
        findings, reference = self._try(kept, self._comparator, give_up_at), self._comparator.reference
        if findings.usage <= give_up_at:
            self.errors[kept] = findings.error if math.isfinite(findings.usage) else None
        if self.count == 1:
            usages = dict(zip(reference.numbers, findings.batch_usage, strict=False))  # a crash cuts them short
            self._comparator = self._comparator.on(
                reference.only(sorted(reference.numbers, key=lambda n: -usages.get(n, math.inf)))
            )
        return findings.usage

    def worst_batch_usage(self, kept: frozenset[str]) -> float:
        reference = self._comparator.reference
        return max(
            self._try(kept, self._comparator.on(reference.only(reference.numbers[:1]))).batch_usage, default=math.inf
        )

    def finish(self) -> None:
        self._bar.update(self._task, total=self.count)
