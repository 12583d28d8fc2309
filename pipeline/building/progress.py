"""A progress bar for TensorRT's build phases, which also lets Ctrl-C stop a build."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from rich.progress import TaskID

from pipeline.console import progress_bar, say
from pipeline.runtime.trt import Backend

_DEEPEST = 3


@contextmanager
def monitor(backend: Backend, config: Any, title: str) -> Iterator[None]:
    """Show the progress of the build in this block. With an empty title it shows nothing."""
    if not hasattr(backend.api, "IProgressMonitor"):
        if title:
            say(f"{title}. {backend} shows no progress, and can take minutes.")
        yield
        return
    bar = progress_bar()
    tasks: dict[str, TaskID] = {}
    depths: dict[str | None, int] = {None: -1}
    totals: dict[str, int] = {}
    interrupted = threading.Event()

    class Monitor(backend.api.IProgressMonitor):  # type: ignore[misc,name-defined]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            depth = depths[phase] = depths.get(parent, -1) + 1
            totals[phase] = steps
            if title and depth <= _DEEPEST:
                tasks[phase] = bar.add_task("  " * depth + (phase if depth else title), total=steps)

        def step_complete(self, phase: str, step: int) -> bool:
            if phase in tasks:
                bar.update(tasks[phase], completed=step + 1)
            return not interrupted.is_set()

        def phase_finish(self, phase: str) -> None:
            if phase in tasks and depths[phase]:
                bar.remove_task(tasks.pop(phase))
            elif phase in tasks:  # TensorRT does not report the last step
                bar.update(tasks[phase], completed=totals[phase])

    # An exception cannot cross TensorRT's own code, so the signal only sets a flag.
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGINT, lambda *_: interrupted.set()) if in_main_thread else None
    try:
        with bar if title else nullcontext():
            config.progress_monitor = _held = Monitor()
            yield
    finally:
        if before is not None:
            signal.signal(signal.SIGINT, before)
    if interrupted.is_set():
        raise KeyboardInterrupt
