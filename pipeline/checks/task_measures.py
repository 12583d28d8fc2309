"""Measure a task's outputs by what they mean for its answers. docs/validation.md states these measures for users."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.checks import measures
from pipeline.checks.measures import Measures
from pipeline.config.task_kinds import OUTPUTS, WINDOWED
from pipeline.data.store import OutputFacts
from pipeline.data.token_rows import MASK
from pipeline.detection import boxes
from pipeline.runtime.manifest import Array, Arrays

_SCORING = ("classification", "reranking", "token-classification", "question-answering")
_SMALLEST_SIDE = 0.1  # of the image. A smaller box is allowed as many pixels as one of this size


def of(task: Mapping[str, Any], got: Arrays, want: Arrays, facts: Mapping[str, OutputFacts]) -> dict[str, Measures]:
    """Return the measures of those outputs that the task has its own for."""
    needed = OUTPUTS.get(task.get("name", ""), ())
    if not all(n in want and got[n].shape == want[n].shape and np.isfinite([got[n], want[n]]).all() for n in needed):
        return {}
    if task.get("name") in _SCORING:
        return {name: _of_logits(got[name], want[name], facts[name], task.get("activation")) for name in needed}
    if task.get("name") == "detection" and "labels" in task:
        layout = boxes.layout_of_queries(want, len(task["labels"]))
        images = zip(*(boxes.decode(side, layout, None) for side in (got, want)), strict=True)
        error = max(_unmatched(one, other) for pair in images for one, other in (pair, pair[::-1]))
        return dict.fromkeys(needed, Measures(error=error))
    return {}


def without_padding(task: Mapping[str, Any], inputs: Arrays, got: Arrays, want: Arrays) -> Arrays:
    """No answer reads the logits of a padding token. So those count as right, if they are finite."""
    if task.get("name") not in WINDOWED or MASK not in inputs:
        return got
    is_padding, found = inputs[MASK] == 0, dict(got)
    for name in want.keys() & OUTPUTS[task["name"]]:
        if got[name].shape == want[name].shape and want[name].shape[:2] == is_padding.shape:
            unread = is_padding.reshape(is_padding.shape + (1,) * (want[name].ndim - 2)) & np.isfinite(got[name])
            found[name] = np.where(unread, want[name], got[name])
    return found


def _of_logits(got: Array, want: Array, facts: OutputFacts, activation: str | None) -> Measures:
    """Hold the probabilities. A sure answer hides any fault from those, so the logits are held too."""
    found = measures.measure(got, want, replace(facts, scale=facts.scale / measures.NEAR_ZERO_SHARE))
    got, want = got.astype(np.float64), want.astype(np.float64)
    spread = np.maximum(np.ptp(want, axis=-1, keepdims=True), facts.scale or measures.NEAR_ZERO)
    errors = [found.error, (abs(got - want) / spread).max()]
    if activation != "none":
        chances = boxes.ACTIVATIONS[activation or "softmax"]
        errors.append(abs(chances(got) - chances(want)).max())
    return replace(found, error=float(max(errors)))


def _unmatched(one: boxes.Candidates, other: boxes.Candidates) -> float:
    """Return how far the boxes that one side keeps are from the other's, in score or in a corner.

    A box just above the threshold may be lost. The median query counts too, as an image may have no box to keep.
    """
    sides = np.maximum((one.corners[:, 2:] - one.corners[:, :2]).max(axis=1), _SMALLEST_SIDE)
    moved = abs(one.corners[:, None] - other.corners).max(axis=2) / sides[:, None]
    labels, scores = one.scores.argmax(axis=1), one.scores.max(axis=1)
    apart = np.maximum(moved, abs(scores[:, None] - other.scores[:, labels].T)).min(axis=1)
    return float(max(np.minimum(apart, scores - boxes.KEPT_SCORE).max(), np.median(apart)))
