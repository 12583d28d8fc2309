"""Narrow a failed validation to its worst cases, so that finding the cause and repairing it need not run them all."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.checks.comparator import Comparator, Run
from pipeline.checks.findings import Findings
from pipeline.data import batches, store
from pipeline.data.batches import SAMPLES, Batch
from pipeline.data.decoder_steps import POSITION, are_steps
from pipeline.data.ranges import Point
from pipeline.data.store import Reference
from pipeline.data.token_rows import IDS
from pipeline.runtime.manifest import Arrays

_BATCHES, _ROWS, _STEPS = 4, 2, 16


def _worst(failed: dict[int, float], count: int) -> list[int]:
    return sorted(failed, key=lambda number: -failed[number])[:count]


def worst(reference: Reference, findings: Findings, count: int = 1) -> Reference | None:
    """Return the worst batches, or the worst sequence up to its last failure. None means that only a rate failed."""
    if findings.failed_batches or not findings.failed_steps:
        return reference.only(_worst(findings.failed_batches, count), range(0)) if findings.failed_batches else None
    (step,), starts = _worst(findings.failed_steps, 1), [*reference.sequence_starts(), reference.facts.steps]
    start, end = max(n for n in starts if n <= step), min(n for n in starts if n > step)
    return reference.only([], range(start, max(n for n in findings.failed_steps if n < end) + 1))


def record(
    comparator: Comparator, findings: Findings, failed: Run, for_an_engine: bool, folder: Path
) -> tuple[Reference, frozenset[int]]:
    """Write a small reference on which `failed` fails. Return it, with the numbers of the samples that it holds.

    An engine's result depends on the shape, so for one a batch keeps its size.
    """
    whole, entries, seen = comparator.reference, list[dict[str, object]](), set[int]()
    cases = worst(whole, findings, 1 if for_an_engine else _BATCHES)
    assert cases
    for number, batch in zip(cases.numbers, cases.batches(), strict=True):
        rows = _failing_rows(comparator, batch, failed(batch.inputs))
        earlier = whole.facts.batches[: number if batch.role == SAMPLES else 0]  # the others repeat the first samples
        first = sum(entry["rows"] for entry in earlier if entry["role"] == SAMPLES)
        seen.update((first + row) % whole.facts.samples for row in rows or range(batch.rows))
        if rows:
            sizes, size = whole.ranges[str(whole.interface.batch)], batches.row_count(batch.inputs, whole.interface)
            batch = _of_rows(
                batch, np.resize(rows, size if for_an_engine else sizes.nearest(len(rows))).tolist(), whole
            )
        entries.append(store.write_batch(folder, len(entries), replace(batch, role="failed", labels=None)))
    count = 0
    is_a_decoder = not for_an_engine and are_steps(whole.interface)
    for step in _in_blocks(cases, _worst(findings.failed_steps, _STEPS)) if is_a_decoder else cases.steps():
        store.write_step(folder, count, *step)
        count += 1
    store.write_facts(folder, whole.interface, whole.ranges, replace(whole.facts, batches=entries, steps=count))
    return Reference(folder), frozenset(seen)


def points(cases: Reference) -> list[Point]:
    """Return the shapes of some cases. Those of steps are known only where the state keeps its shape."""
    feeds: Iterable[Arrays] = (batch.inputs for batch in cases.batches())
    if are_steps(cases.interface):
        feeds = itertools.chain(feeds, itertools.accumulate((inputs for inputs, _ in cases.steps()), operator.or_))
    return [batches.point_of(feed, cases.interface) for feed in feeds]


def _failing_rows(comparator: Comparator, batch: Batch, outputs: Arrays) -> list[int]:
    """Return the worst rows that fail alone, if the batch can be taken apart."""
    reference, failed = comparator.reference, dict[int, float]()
    if not reference.interface.batch or any(facts.batch_axis is None for facts in reference.facts.outputs.values()):
        return []
    for row in range(batch.rows):
        got, want = (_of_rows(own, [row], reference) for own in (replace(batch, outputs=outputs), batch))
        with (findings := Findings()).of_case(failed, row):
            comparator.check(got.outputs, want, "", findings)
    return [] if reference.interface.mixes_samples else _worst(failed, _ROWS)


def _of_rows(batch: Batch, rows: list[int], reference: Reference) -> Batch:
    axes = {name: facts.batch_axis for name, facts in reference.facts.outputs.items()}
    outputs = {name: np.take(array, rows, axes.get(name) or 0) for name, array in batch.outputs.items()}
    return Batch(batch.role, batches.take_rows(batch.inputs, reference.interface, rows), len(rows), None, outputs)


def _in_blocks(sequence: Reference, kept: Collection[int]) -> Iterator[list[Arrays]]:
    """Join a decoder's steps into blocks of tokens, which fill its cache as well. Each of `kept` ends one."""
    block: Arrays = {}
    feed: Arrays = {}
    for number, (inputs, outputs) in zip(sequence.step_numbers, sequence.steps(), strict=True):
        feed |= {name: inputs[name] for name in (IDS, POSITION) if name in inputs}
        if block:
            block[IDS] = np.concatenate([block[IDS], feed[IDS]], axis=1)
        block = block or inputs | feed
        is_full = block[IDS].shape[1] >= sequence.ranges["tokens"].max or feed[IDS].shape[1] > 1
        if is_full or number in kept or number in (sequence.step_numbers[0], sequence.step_numbers[-1]):
            yield [block, outputs]
            block = {}
