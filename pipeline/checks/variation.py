"""Measure an output against how much it varies over the samples. docs/validation.md states this for users.

An output that is mostly a constant offset, or one score beside large coordinates, can stop following the input while
its error stays tiny against its size.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pipeline.data.store import OutputFacts
from pipeline.runtime.manifest import Array, Shape

_ENOUGH_ROWS = 16
_NOISE = 1e-5  # variation below this share of the size is float32's own rounding
_STANDS_OUT = 10  # times the median channel's error
_COLLAPSED = 0.1  # of a channel's variation is left
_MOST_SHAPES = 4


class _Sums:
    """Running sums for each element, taken about the first row so that a large offset costs no digits."""

    def __init__(self, got: Array, want: Array) -> None:
        self.first = np.stack([want, got, got - want])
        self.rows, self.used = 0, np.zeros(want.shape, np.int64)
        self._sums, self._squares = np.zeros_like(self.first), np.zeros_like(self.first)

    def add(self, got: Array, want: Array) -> None:
        self.rows += len(want)
        self.used += (want != 0).sum(axis=0)
        for side, values in enumerate((want, got, got - want)):
            moved = values - self.first[side]
            self._sums[side] += moved.sum(axis=0)
            self._squares[side] += np.einsum("i...,i...->...", moved, moved)

    def variances(self) -> Array:
        """Return those of the reference, of the output, and of their difference."""
        return np.asarray(np.maximum(self._squares / self.rows - (self._sums / self.rows) ** 2, 0))


class Variation:
    """Each sample is a row, as is each position along a dynamic axis, such as a token."""

    def __init__(self, facts: OutputFacts) -> None:
        self._facts = facts
        self._row_axes = sorted({facts.batch_axis, *(axis for axis, _ in facts.follows)} - {None})  # type: ignore[type-var]
        self._by_shape: dict[Shape, _Sums] = {}
        self._samples = 0

    def add(self, got: Array, want: Array, samples: int) -> None:
        """Count the first `samples` of a batch. The others only fill it."""
        if want.dtype.kind != "f" or got.shape != want.shape or not want.size:
            return
        finite = np.isfinite(want) & np.isfinite(got)
        got, want = (self._rows(np.where(finite, array, 0), samples) for array in (got, want))
        if want.shape[1:] not in self._by_shape and len(self._by_shape) < _MOST_SHAPES:
            self._by_shape[want.shape[1:]] = _Sums(got[0], want[0])
        if sums := self._by_shape.get(want.shape[1:]):
            sums.add(got, want)
            self._samples += samples

    def _rows(self, array: Array, samples: int) -> Array:
        if self._facts.batch_axis is not None:
            array = np.take(array, range(samples), self._facts.batch_axis)
        array = np.moveaxis(array, self._row_axes, range(count := len(self._row_axes)))  # type: ignore[arg-type]
        return array.reshape(-1, *array.shape[count:], 1).astype(np.float64)

    def worst(self, max_error: float) -> tuple[float, str]:
        """Return the greatest error as a share of the variation, and the part of the output that has it."""
        enough = (sums for sums in self._by_shape.values() if min(sums.rows, self._samples) >= _ENOUGH_ROWS)
        floor = max_error * min(1, self._facts.scale)
        return max((found for sums in enough for found in self._errors(sums, floor)), default=(0.0, ""))

    def _errors(self, sums: _Sums, floor: float) -> Iterator[tuple[float, str]]:
        variances, noise = sums.variances(), (_NOISE * sums.first[0]) ** 2
        if (whole := variances[0].sum()) > noise.sum():
            yield float(np.sqrt(variances[2].sum() / whole)), ""
        axes = [axis for axis in range(len(self._row_axes) + noise.ndim - 1) if axis not in self._row_axes]
        for position, axis in enumerate(axes):
            others = tuple(other for other in range(noise.ndim) if other != position)
            want, got, missed, rounding = (np.sqrt(part.mean(axis=others)) for part in (*variances, noise))
            (varying,) = np.nonzero((want > np.maximum(floor, rounding)) & (sums.used.sum(axis=others) >= _ENOUGH_ROWS))
            if not varying.size:
                continue
            # Among many channels of a noisy output, some are worse by chance. Those count only in the whole.
            errors = missed[varying] / want[varying]
            stands_out = errors > _STANDS_OUT * np.quantile(errors, 0.5, method="lower")
            errors *= stands_out | (got[varying] < _COLLAPSED * want[varying])
            yield float(errors.max()), f"channel {varying[errors.argmax()]} on axis {axis} of "
