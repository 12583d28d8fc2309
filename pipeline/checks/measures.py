"""How far one output is from its reference. docs/validation.md states these measures for users."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import overload

import numpy as np

from pipeline.data.store import OutputFacts
from pipeline.runtime.manifest import Array

NEAR_ZERO_SHARE = 0.1  # of the output's typical size
NEAR_ZERO = 1e-6  # stands in for that where the output is always zero
SMALL_SHARE = 1 / 8  # a channel below this share of the rest is small
SMALL_FLOOR = 1e-4
_ENOUGH_VALUES = 16  # fewer than this can be small by chance
_ENOUGH_CHANNELS = 1 / 32  # and so can a smaller share of the channels
_LEVELS = 3
_SHORT_OUTPUT = 512
_LARGE, _MARK = 2**22, 1021  # values: of an output, and those that tell most of its rows apart
_LEAST_FILL, _FILL_GAP = 5000, 64


@dataclass(frozen=True)
class Measures:
    error: float = 0.0
    small_error: float = 0.0
    cosine: float = 1.0

    def worst(self, other: Measures) -> Measures:
        return Measures(
            max(self.error, other.error), max(self.small_error, other.small_error), min(self.cosine, other.cosine)
        )


@overload
def rounded(value: float, digits: int = 4) -> float: ...
@overload
def rounded(value: float | None, digits: int = 4) -> float | None: ...
def rounded(value: float | None, digits: int = 4) -> float | None:
    return None if value is None else float(f"{value:.{digits}g}")


def new_nonfinite(got: Array, want: Array) -> str | None:
    """Say what is wrong if there is a NaN, or an infinity that the reference does not have."""
    if got.dtype.kind != "f":
        return None
    if np.isnan(got).any():
        return "holds NaN"
    if got.shape != want.shape:
        return "holds infinity" if np.isinf(got).any() and not np.isinf(want).any() else None
    infinite = np.isinf(got) | np.isinf(want)
    return None if np.array_equal(got[infinite], want[infinite]) else "differs from the reference by an infinity"


def measure(got: Array, want: Array, facts: OutputFacts) -> Measures:
    """Measure two arrays of one shape, on the worst sample."""
    if not want.size:
        return Measures()
    if want.dtype.kind == "b" or (want.dtype.kind in "iu" and want.dtype.itemsize > 1):
        # Indices and masks are right or wrong, and the distance between two of them means nothing.
        got, want = _rows(got, facts), _rows(want, facts)
        in_use = np.maximum(((got != 0) | (want != 0)).sum(axis=1), 1)
        return Measures(error=float(((got != want).sum(axis=1) / in_use).max()))
    if facts.batch_axis is not None and want.size > _LARGE:
        got, want = _without_repeats(got, want, facts.batch_axis)
    if not (finite := np.isfinite(want)).all():
        got, want = (np.where(finite, array, 0) for array in (got, want))
    got, want = got.astype(np.float64), want.astype(np.float64)
    whole = _measure(got, want, facts)
    if (peak := max(want.max(), -want.min())) < _LEAST_FILL:
        return whole
    rest = np.where(filled := np.abs(want) >= peak / 2, 0, want)
    if not 0 < np.abs(rest).max() < peak / _FILL_GAP:
        return whole
    # A mask's fill value, such as -1e9, would hide every real value beside it.
    scale = float(np.sqrt(np.mean(want[~filled] ** 2)))
    return whole.worst(_measure(np.where(filled, 0, got), rest, replace(facts, scale=scale)))


def _without_repeats(got: Array, want: Array, axis: int) -> tuple[Array, Array]:
    """A batch at the end of the range holds a few samples again and again."""
    ours, theirs, kept = np.moveaxis(got, axis, 0), np.moveaxis(want, axis, 0), dict[bytes, int]()
    for row, own in enumerate(theirs):
        first = kept.setdefault(mark := own.flat[:: max(1, own.size // _MARK)].tobytes(), row)
        if first != row and not (np.array_equal(ours[first], ours[row]) and np.array_equal(theirs[first], own)):
            kept[mark + str(row).encode()] = row
    return np.take(got, list(kept.values()), axis), np.take(want, list(kept.values()), axis)


def _measure(got: Array, want: Array, facts: OutputFacts) -> Measures:
    got_rows, want_rows, missed = _rows(got, facts), _rows(want, facts), got - want
    floor = (NEAR_ZERO_SHARE * facts.scale or NEAR_ZERO) * np.sqrt(want_rows.shape[1])
    got_norms, want_norms = _norms(got_rows), _norms(want_rows)
    errors = _norms(_rows(missed, facts)) / np.maximum(want_norms, floor)
    directed = want_norms > NEAR_ZERO * min(facts.scale or 1, 1)
    products = np.einsum("ij,ij->i", got_rows, want_rows)
    cosines = products[directed] / np.maximum((got_norms * want_norms)[directed], 1e-300)
    return Measures(float(errors.max()), _small_error(missed, want, want_norms, facts), float(cosines.min(initial=1.0)))


def _norms(rows: Array) -> Array:
    """Unlike `np.linalg.norm`, this makes no copy, and a batch of logits can have gigabytes."""
    norms: Array = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms


def _rows(array: Array, facts: OutputFacts) -> Array:
    if facts.batch_axis is None:
        return array.reshape(1, -1)
    return np.moveaxis(array, facts.batch_axis, 0).reshape(array.shape[facts.batch_axis], -1)


def _small_error(missed: Array, want: Array, norms: Array, facts: OutputFacts) -> float:
    """Measure the channels that are much smaller than the rest by their own size, along each axis in turn.

    They are pooled, so that one nearly dead channel cannot fail an honest engine.
    """
    worst = 0.0
    distinct = np.unique(norms.astype(np.float32), return_index=True)[1]
    if len(distinct) < len(norms):  # samples repeated to fill a batch are no further evidence
        missed, want = (np.take(array, distinct, facts.batch_axis) for array in (missed, want))
    axes, is_used = list(range(want.ndim)), want != 0
    for axis, count in enumerate(want.shape):
        if axis == facts.batch_axis or count < 2 or want.size // count < _ENOUGH_VALUES:
            continue
        power, miss = (np.einsum(own, axes, own, axes, [axis]) / (want.size // count) for own in (want, missed))
        used = is_used.sum(axis=tuple(other for other in axes if other != axis))
        for _ in range(_LEVELS):
            small = (power < SMALL_SHARE**2 * power.mean()) & (used > 0)
            power, miss, used = power[small], miss[small], used[small]
            if used.sum() < _ENOUGH_VALUES or len(used) < _ENOUGH_CHANNELS * count:
                break
            worst = max(worst, float(np.sqrt(miss.mean() / max(power.mean(), SMALL_FLOOR**2))))
    return worst


class Gathered:
    """Collects the samples of small batches, because a short output shows its small channels only across many."""

    def __init__(self, facts: OutputFacts) -> None:
        self._facts = facts
        self._pairs: list[tuple[Array, Array]] = []

    def add(self, got: Array, want: Array) -> float:
        """Return the small channels' error over the latest samples."""
        axis = self._facts.batch_axis
        if axis is None or want.dtype.kind != "f" or not 0 < want.size // want.shape[axis] <= _SHORT_OUTPUT:
            return 0.0
        pair = np.moveaxis(got, axis, 0), np.moveaxis(want, axis, 0)
        alike = [old for old in self._pairs if old[1].shape[1:] == pair[1].shape[1:]]
        self._pairs = [*alike[-_ENOUGH_VALUES:], pair]
        got, want = (np.concatenate(side)[-2 * _ENOUGH_VALUES :] for side in zip(*self._pairs, strict=True))
        return measure(got, want, replace(self._facts, batch_axis=0)).small_error
