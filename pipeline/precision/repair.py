"""Score variants of a converted graph against the tolerance, for the search."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import onnx_ir as ir
from rich.progress import Progress

from pipeline.checks.comparator import Comparator, Run
from pipeline.checks.findings import Findings
from pipeline.errors import BuildError, EngineError
from pipeline.graph import cpu
from pipeline.precision import layer_bisect, search
from pipeline.precision.layer_bisect import Opener

Variant = Callable[[frozenset[str]], ir.Model]  # the graph with some nodes kept in higher precision
_EASY = 0.4  # of the tolerance. A batch that uses no more in low precision is left out of the search


class _TooSlow(Exception):
    """A bisection would not end within the time limit."""


@contextmanager
def on_cpu(model: ir.Model) -> Iterator[Run]:
    yield cpu.faithful_runner(model)


class ScoredTrials:
    """The first trial is always made. Later ones run its worst batches first, and leave its best ones to `confirm`."""

    def __init__(
        self, variant: Variant, opener: Opener, comparator: Comparator, seconds: float, bar: Progress, title: str
    ):
        self._variant, self._open, self._comparator = variant, opener, comparator
        self._easy: Comparator | None = None
        self.leads: set[str] = set()  # all that `first_wrong` has named
        self._bar, self._task = bar, bar.add_task(title, total=search.MOST_TRIALS + 1)
        self._start, self._seconds = time.monotonic(), seconds
        self.count = 0
        self._faults: dict[frozenset[str], tuple[float, list[str]]] = {}  # the worst batch's usage, and what fails
        self.errors: dict[frozenset[str], float | None] = {}  # of the trials that ran to their end

    def _try(self, kept: frozenset[str], comparator: Comparator, give_up_at: float = math.inf) -> Findings:
        self._begin()
        try:
            with self._open(self._variant(kept)) as run:
                return comparator.score(run, give_up_at)
        except (BuildError, EngineError) as error:  # TensorRT fails on some mixes of precisions
            if not kept:
                raise
            (findings := Findings()).fail(("", "run"), str(error))
            return findings

    def _begin(self) -> None:
        if self.count and self.time_used() > 1:
            raise search.OutOfTime
        self.count += 1
        self._bar.update(self._task, completed=self.count)

    def time_used(self) -> float:
        return (time.monotonic() - self._start) / self._seconds

    def first_wrong(self, exact: ir.Model, kept: frozenset[str]) -> list[str]:
        """Return the first node that differs on the worst batch, after any whose fusion with it has the fault."""
        worst, failing = self._faults[kept]
        if not (reference := self._comparator.reference).numbers or reference.interface.nms or not worst:
            return []
        batch, graphs = next(reference.batches()), (exact, self._variant(kept))
        outputs, first, start = failing or list(batch.outputs), self.count, self.time_used()

        def tell(_: layer_bisect.Probe) -> None:
            """Stop early, and leave the time to the other remedies."""
            self._begin()
            done, now = self.count - first, self.time_used()
            to_come = max(len(exact.graph).bit_length() - done, 0) + 1  # the last is the trial of what is found
            if now + to_come * (now - start) / done > 1:
                raise _TooSlow

        try:
            found = layer_bisect.on_batch(graphs, self._open, self._comparator, batch, worst, outputs, tell)
        except _TooSlow:
            return []
        self.leads.update(found.suspects)
        return found.suspects

    def usage(self, kept: frozenset[str], give_up_at: float = math.inf) -> float:
        findings, reference = self._try(kept, self._comparator, give_up_at), self._comparator.reference
        if findings.usage <= give_up_at:
            self.errors[kept] = findings.error if math.isfinite(findings.usage) else None
        worst = max(findings.batch_usage, default=0)
        self._faults[kept] = worst, findings.failing_outputs
        if self.count == 1:
            usages = dict(zip(reference.numbers, findings.batch_usage, strict=False))  # a crash cuts them short
            order = sorted(reference.numbers, key=lambda n: -usages.get(n, math.inf))
            is_by_batch = worst > _EASY and math.isclose(findings.usage, worst)  # a rate needs them all
            if easy := [n for n in order if is_by_batch and usages.get(n, math.inf) <= _EASY]:
                self._easy = self._comparator.on(reference.only(easy, range(0)))
            self._comparator = self._comparator.on(reference.only(order[: len(order) - len(easy)]))
        return findings.usage

    def confirm(self, kept: frozenset[str]) -> bool:
        """Return whether the batches that were left out still meet the tolerance, and count their error too."""
        if not (kept and self._easy):
            return True
        self._seconds = math.inf
        findings, error = self._try(kept, self._easy), self.errors[kept]
        if error is not None:
            self.errors[kept] = max(error, findings.error or 0) if math.isfinite(findings.usage) else None
        return findings.usage <= 1

    def worst_batch_usage(self, kept: frozenset[str]) -> float:
        if not (reference := self._comparator.reference).numbers:  # there is only a sequence
            return self._try(kept, self._comparator).usage
        worst = self._comparator.on(reference.only(reference.numbers[:1], range(0)))
        return max(self._try(kept, worst).batch_usage, default=math.inf)

    def finish(self) -> None:
        self._bar.update(self._task, total=self.count)
