"""Near-ties: two scores so close that an engine within its tolerance may swap them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pipeline.runtime.manifest import Array


def are_near(first: Array, second: Array, scale: float, max_error: float) -> Array:
    """`scale` is the typical size of the output that holds the scores."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    with np.errstate(invalid="ignore"):  # masked scores are infinite
        size = np.maximum(np.minimum(abs(first), abs(second)), scale)
        return np.asarray((first == second) | (abs(first - second) <= max_error * size))


def without_near_ties(got: Array, want: Array, scores: Array, scale: float, max_error: float) -> Array:
    """Where `want` is an argmax or a top-k of the reference's `scores`, undo the swaps of near-ties in `got`."""
    for axis, shape in _ways_to_index(want, scores):
        theirs, ours = want.reshape(shape), got.reshape(shape)
        if not all(0 <= indices.min() <= indices.max() < scores.shape[axis] for indices in (theirs, ours)):
            continue
        best, taken = (np.take_along_axis(scores, indices.astype(np.int64), axis) for indices in (theirs, ours))
        if np.array_equal(best, np.take(-np.sort(-scores, axis), range(shape[axis]), axis)):
            return np.where(are_near(best, taken, scale, max_error), theirs, ours).reshape(got.shape)
    return got


def _ways_to_index(indices: Array, scores: Array) -> Iterator[tuple[int, tuple[int, ...]]]:
    for axis in range(scores.ndim):
        before, after = scores.shape[:axis], scores.shape[axis + 1 :]
        count = indices.shape[axis] if indices.ndim == scores.ndim else 1
        if indices.shape in ((*before, *after), (*before, count, *after)) and count <= scores.shape[axis]:
            yield axis, (*before, count, *after)
