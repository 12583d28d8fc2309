"""Time a task from raw samples to answers, beside the call of the model's own library."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pipeline import tasks
from pipeline.config.model import SourceSettings
from pipeline.config.task_kinds import GENERATING
from pipeline.console import warn
from pipeline.data import texts
from pipeline.data.interface import Interface
from pipeline.errors import InputError, summary
from pipeline.results import JobRate
from pipeline.tasks import own_call

_TEXTS, _FILES, _GENERATED = 4096, 256, 64  # the samples are repeated or cut to so many
_ROUNDS = 3


def measure(
    folder: Path, samples: Sequence[Any], interface: Interface, source: SourceSettings | None
) -> JobRate | None:
    """Return None for an engine that gives no answers to these samples."""
    count = _GENERATED if interface.task["name"] in GENERATING else _TEXTS if texts.is_text(samples[0]) else _FILES
    samples = list(itertools.islice(itertools.cycle(samples), count))
    with tasks.load(folder, allow_failed=True) as task:
        try:
            ours = _rate(functools.partial(task.predict, max_new_tokens=own_call.new_tokens(interface, True)), samples)
        except InputError:
            return None
    if source:
        try:
            name, answers = tasks.named(source.task).library_call(source, interface, on_gpu=True)
            return JobRate(samples_per_s=ours, source=name, source_samples_per_s=_rate(answers, samples))
        except Exception as error:  # the comparison is an extra
            warn(f"The library's own call is not timed, as it does not run on this GPU: {summary(error, 1)}")
    return JobRate(samples_per_s=ours)


def _rate(answers: Callable[[Sequence[Any]], object], samples: Sequence[Any]) -> float:
    """Return the best of a few rounds."""
    seconds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        answers(samples)
        seconds.append(time.perf_counter() - start)
    return round(len(samples) / min(seconds), 1)
