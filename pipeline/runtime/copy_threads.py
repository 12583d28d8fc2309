"""Threads that share the copying of one large array.

Hand-overs of the GIL cost more than the copying. So these threads keep their CUDA context and wait on a bare queue,
which is much quicker than a thread pool with futures.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np

from pipeline.runtime import cuda
from pipeline.runtime.manifest import Array

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(8, _CORES)  # the caller's among them; more are no faster
PIECE_BYTES = 1 << 20  # one thread copies this in about the time that it takes to wake another
_Task = tuple[Callable[[int], None], int, "SimpleQueue[Exception | None]"]


def _serve(tasks: SimpleQueue[_Task], device: cuda.Device) -> None:
    adopted = False
    while True:
        work, piece, done = tasks.get()
        outcome = None
        try:
            if not adopted:
                device.adopt_thread()
                adopted = True
            work(piece)
        except Exception as error:
            outcome = error
        del work  # it holds the caller's array
        done.put(outcome)


@functools.cache
def _queue(process: int, index: int) -> SimpleQueue[_Task]:
    """Return the queue of one GPU's threads in this process. A forked child has none of its parent's."""
    tasks: SimpleQueue[_Task] = SimpleQueue()
    for _ in range(THREADS - 1):
        threading.Thread(target=_serve, args=(tasks, cuda.Device(index)), name="trt-pipeline-copy", daemon=True).start()
    return tasks


def share(work: Callable[[int], None], pieces: int, device: cuda.Device) -> None:
    """Call `work` with each piece's number, the first on this thread, and return when all are done."""
    tasks = _queue(os.getpid(), device.index)
    done: SimpleQueue[Exception | None] = SimpleQueue()
    for piece in range(1, pieces):
        tasks.put((work, piece, done))
    try:
        work(0)
    finally:
        # Even on an error, or a thread could still be writing when the next call fills the buffer.
        errors = [done.get() for _ in range(1, pieces)]
    for error in filter(None, errors):
        raise error


def copy_each(targets: Sequence[Array], sources: Sequence[Array], device: cuda.Device | None) -> None:
    """Copy each array to its target, on as many threads as their size repays."""
    count = max(1, min(THREADS, len(targets), sum(target.nbytes for target in targets) // PIECE_BYTES))

    def work(piece: int) -> None:
        for target, source in zip(targets[piece::count], sources[piece::count], strict=True):
            np.copyto(target, source)

    if device:
        share(work, count, device)
    else:
        list(map(work, range(count)))
