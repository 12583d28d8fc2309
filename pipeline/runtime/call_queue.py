"""Hold calls until they make a batch, and hand each batch to a worker thread. This knows nothing of engines."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import EngineError, QueueFull

_WORKERS = 2  # one gathers a batch while the other's computes
_IDLE_SECONDS = 10  # after this a worker ends, so that a queue which nobody closes holds no engine
_LEAST_FILL = 0.25  # an emptier batch takes longer than its calls would in smaller ones


@dataclass(eq=False)
class QueuedCall:
    feed: Any
    rows: int
    kind: Hashable  # only calls of one kind can share a batch
    arrived: float = field(default_factory=time.monotonic)
    result: Future[Any] = field(default_factory=Future)
    sleeps_on: threading.Lock | None = None  # while a thread waits for the result


class CallQueue:
    """`run` takes some calls and one of `sizes` that holds their rows, and returns a result for each call."""

    def __init__(
        self, run: Callable[[Sequence[QueuedCall], int], Sequence[Any]], sizes: Sequence[int], delay: float, limit: int
    ) -> None:
        self._run, self._sizes, self._delay, self._limit = run, sorted(sizes), delay, limit
        self._changed = threading.Condition()
        self._waiting: list[QueuedCall] = []
        self._workers: list[threading.Thread] = []
        self._running = 0  # calls
        self._expected, self._expected_until = 0, 0.0  # the callers of the last batch are likely to be back
        self._finished: deque[QueuedCall] = deque()  # whose threads are yet to be woken
        self._closed = False

    def run(self, call: QueuedCall) -> Any:
        """Wait for a call's result. A lone caller runs it on its own thread."""
        (lock := threading.Lock()).acquire()
        call.sleeps_on = lock
        try:
            if self._enqueue(call, may_run_here=True):
                lock.acquire()
            else:
                call.sleeps_on = None
                self._serve([call], call.rows)
        finally:
            call.sleeps_on = None
            self._wake_next()
        return call.result.result()

    def submit(self, call: QueuedCall) -> Future[Any]:
        self._enqueue(call, may_run_here=False)
        return call.result

    def _wake_next(self) -> None:
        """Each thread wakes the next. Woken all at once, they would only go back to sleep, waiting for the GIL."""
        with contextlib.suppress(IndexError):
            while not (lock := self._finished.popleft().sleeps_on):
                pass
            lock.release()

    def _enqueue(self, call: QueuedCall, may_run_here: bool) -> bool:
        """Return whether the call was left to the workers."""
        with self._changed:
            if self._closed:
                raise EngineError("This Batcher is closed. Create another.")
            if len(self._waiting) >= self._limit:
                raise QueueFull(f"{self._limit} calls are waiting already. Try again later, or raise `max_queue`.")
            is_lone = not (self._waiting or self._running) and (
                self._expected <= 1 or call.arrived > self._expected_until
            )
            if not (is_lone and may_run_here):
                self._waiting.append(call)
                if len(self._workers) < _WORKERS:
                    self._workers.append(threading.Thread(target=self._work, name="trt-pipeline-batch", daemon=True))
                    self._workers[-1].start()
                if len(self._waiting) in (1, self._running or self._expected) or self._is_full():
                    self._changed.notify()
                return True
            self._running += 1
            return False

    def close(self) -> None:
        """Refuse new calls, and return when those that are waiting have their results."""
        with self._changed:
            self._closed, workers = True, list(self._workers)
            self._changed.notify_all()
        for worker in workers:
            worker.join()

    def _is_full(self) -> bool:
        return sum(call.rows for call in self._waiting[: self._sizes[-1]]) >= self._sizes[-1]

    def _seconds_left(self) -> float:
        """Return how much longer the oldest call waits for company."""
        if self._closed or self._is_full() or len(self._waiting) >= (self._running or self._expected):
            return 0
        if self._running:  # it could not run yet anyway, and an early start would only make the batches smaller
            return _IDLE_SECONDS
        return min(self._waiting[0].arrived + self._delay, self._expected_until) - time.monotonic()

    def _work(self) -> None:
        while batch := self._next_batch():
            self._serve(*batch)
            del batch  # it holds the callers' arrays

    def _next_batch(self) -> tuple[list[QueuedCall], int] | None:
        with self._changed:
            while not self._waiting or (left := self._seconds_left()) > 0:
                if self._waiting:
                    self._changed.wait(left)
                elif self._closed or not (self._changed.wait(_IDLE_SECONDS) or self._waiting):
                    self._workers.remove(threading.current_thread())
                    return None
            calls, size = self._choose()
            taken = set(calls)
            self._waiting = [call for call in self._waiting if call not in taken]
            self._running += len(calls)
            if self._waiting:
                self._changed.notify()
            return calls, size

    def _choose(self) -> tuple[list[QueuedCall], int]:
        """Return the oldest call with others of its kind, in the largest batch that they need and fill enough."""
        oldest = self._waiting[0]
        alike = [call for call in self._waiting if call.kind == oldest.kind]
        for limit in reversed(self._sizes):
            calls, rows = [], 0
            for call in alike:
                if rows + call.rows > limit:
                    break
                calls.append(call)
                rows += call.rows
            size = next(size for size in self._sizes if size >= rows)
            if len(calls) > 1 and rows >= _LEAST_FILL * size:
                return calls, size
        return [oldest], oldest.rows

    def _serve(self, calls: list[QueuedCall], size: int) -> None:
        taken, calls = len(calls), [call for call in calls if call.result.set_running_or_notify_cancel()]
        try:
            outcomes = self._outcomes(calls, size) if calls else []
        finally:
            with self._changed:
                self._running -= taken
                self._expected, self._expected_until = len(calls) + len(self._waiting), time.monotonic() + self._delay
                if self._waiting:
                    self._changed.notify()
        for call, outcome in zip(calls, outcomes, strict=True):
            (call.result.set_exception if isinstance(outcome, Exception) else call.result.set_result)(outcome)
        self._finished.extend(calls)
        self._wake_next()

    def _outcomes(self, calls: Sequence[QueuedCall], size: int) -> Sequence[Any]:
        """If a batch fails, each of its calls runs alone, so that only the one at fault gets the error."""
        try:
            return self._run(calls, size)
        except Exception as error:
            return [error] if len(calls) == 1 else [self._outcomes([call], call.rows)[0] for call in calls]
