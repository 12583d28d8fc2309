"""Set apart the samples that calibration and repair may see, so that validation has others."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from pipeline.config.precision import Calibration
from pipeline.data import batches, store
from pipeline.data.batches import SAMPLES, Batch
from pipeline.data.store import Reference
from pipeline.runtime.manifest import Arrays, Range

_ROWS = 8  # small batches bound the memory, and let a hopeless trial stop early
_ROWS_AT_RANGE_ENDS = 2


def choose(total: int, settings: Calibration) -> frozenset[int]:
    """Return the numbers of the samples to be seen. They are drawn at random, as data is often sorted by class."""
    count = max(1, min(int(total * settings.share), settings.max_samples))
    draw = random.Random(0)
    return frozenset(sorted(range(total), key=lambda _: draw.random())[:count])


def samples(reference: Reference, chosen: frozenset[int], rows: int = _ROWS) -> Iterator[Batch]:
    """Yield the chosen samples in small batches, without outputs."""
    interface, first = reference.interface, 0
    sizes = reference.ranges[interface.batch] if interface.batch else None
    most = sizes.nearest(rows) if sizes else interface.fixed_batch or 1
    for batch in reference.batches():
        if batch.role != SAMPLES:
            continue
        own = [row for row in range(batch.rows) if first + row in chosen]
        first += batch.rows
        for start in range(0, len(own), most):
            part = own[start : start + most]
            point = {str(interface.batch): sizes.nearest(len(part))} if sizes else {}
            inputs = batches.resize(batches.take_rows(batch.inputs, interface, part), interface, point)
            yield Batch(SAMPLES, inputs, len(part), None if batch.labels is None else batch.labels[part])


def with_ends(reference: Reference, chosen: frozenset[int], every_shape: bool) -> Iterator[Batch]:
    """Yield the chosen samples, after batches of them at the ends of the range.

    Only an engine's result depends on the batch size, so without `every_shape` just the other axes are varied.
    """
    interface, ranges, stream = reference.interface, dict(reference.ranges), samples(reference, chosen)
    if interface.batch and not every_shape:
        size = ranges[interface.batch].nearest(_ROWS_AT_RANGE_ENDS)
        ranges[interface.batch] = Range(size, (size,), size)
    has_ends = any(sizes.min < sizes.max for sizes in ranges.values())
    return batches.with_range_ends(stream, interface, ranges) if has_ends else stream


def record(
    reference: Reference, chosen: frozenset[int], run: Callable[[Arrays], Arrays], every_shape: bool, folder: Path
) -> Reference:
    """Write a reference of the chosen samples alone, with the outputs of `run`."""
    interface, stream = reference.interface, with_ends(reference, chosen, every_shape)
    entries = [
        store.write_batch(folder, number, replace(batch, outputs=run(batch.inputs)))
        for number, batch in enumerate(stream)
    ]
    starts = reference.sequence_starts()
    steps = starts[len(starts) // 2] if len(starts) > 1 else reference.facts.steps  # the first half of the sequences
    for number, step in enumerate(itertools.islice(reference.steps(), steps)):
        store.write_step(folder, number, *step)
    facts = replace(reference.facts, batches=entries, samples=len(chosen), steps=steps)
    store.write_facts(folder, interface, reference.ranges, facts)
    return Reference(folder)
