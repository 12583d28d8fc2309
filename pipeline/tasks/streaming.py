"""Work through a stream of samples a window at a time, so that one is prepared while the GPU computes another."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import Executor, Future, wait
from typing import Any, TypeVar

from pipeline.console import progress_bar
from pipeline.errors import EngineError, InputError, PipelineError, summary

R = TypeVar("R")
AT_ONCE = 3  # windows
_BAR_AFTER_SECONDS = 2


def results(
    work: Callable[[list[Any]], R], samples: Iterable[Any], window: int, pool: Executor
) -> Generator[R, None, None]:
    """Yield the result of each window, in order. A fault is raised after the results of all samples before it.

    The stream itself is read on the caller's thread.
    """
    done, start, bar = 0, time.monotonic(), None
    with contextlib.ExitStack() as stack:
        for some, result in stack.enter_context(contextlib.closing(_started(work, samples, window, pool))):
            try:
                own = [result()]
            except Exception as error:
                yield from _up_to_the_fault(work, some, done, error)
            else:
                yield from own
            done += len(some)
            if not bar and time.monotonic() - start > _BAR_AFTER_SECONDS and sys.stderr and sys.stderr.isatty():
                bar = stack.enter_context(progress_bar())
                bar.add_task("Samples", total=len(samples) if isinstance(samples, Sized) else None)
            if bar:
                bar.update(bar.task_ids[0], completed=done)


def _started(
    work: Callable[[list[Any]], R], samples: Iterable[Any], window: int, pool: Executor
) -> Generator[tuple[list[Any], Callable[[], R]], None, None]:
    """Yield each window with a call that waits for its result."""
    pending: deque[tuple[list[Any], Future[R]]] = deque()
    some: list[Any] = []
    stream, fault = iter(samples), None
    try:
        while True:
            try:
                some.extend(itertools.islice(stream, window))
            except Exception as error:  # of the caller's own stream
                fault = error
            if fault or len(some) < window:
                break
            pending.append((some, pool.submit(work, some)))
            some = []
            while pending and (len(pending) > AT_ONCE or pending[0][1].done()):
                yield pending[0][0], pending.popleft()[1].result
        if some and not pending:  # a short call saves the thread switch
            yield some, lambda: work(some)
        elif some:
            pending.append((some, pool.submit(work, some)))
        while pending:
            yield pending[0][0], pending.popleft()[1].result
        if fault:
            raise fault
    finally:
        if running := [future for _, future in pending if not future.cancel()]:
            wait(running)


def _up_to_the_fault(work: Callable[[list[Any]], R], some: list[Any], before: int, error: Exception) -> Iterator[R]:
    """Halve a window that has failed until the sample to blame is found."""
    if isinstance(error, EngineError) and not isinstance(error, InputError):
        raise error
    if len(some) == 1:
        shown = f"{len(some[0]):,} bytes" if isinstance(some[0], bytes) else f"{str(some[0])!r:.80}"
        cause = str(error) if isinstance(error, PipelineError) else summary(error)
        raise InputError(f"Sample {before + 1} ({shown}): {cause}") from error
    half = len(some) // 2
    for first, part in ((0, some[:half]), (half, some[half:])):
        try:
            result = work(part)
        except Exception as own:
            yield from _up_to_the_fault(work, part, before + first, own)
        else:
            yield result
