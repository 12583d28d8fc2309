"""Make a step of a task's decoder at any shape, such as decoding could have come to.

Its tokens and its cache are padded on the left, so a plain crop would keep the padding and lose the text.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pipeline.data.interface import Interface
from pipeline.data.token_rows import IDS
from pipeline.runtime.manifest import Array, Arrays

POSITION, PAST = "position", "past"


def are_steps(interface: Interface) -> bool:
    return bool(interface.task) and PAST in interface.state


def _text(step: Arrays) -> Array:
    return step[IDS][0, max(0, -step[POSITION][0]) :]


def refilled(resized: Arrays, steps: Sequence[Arrays], number: int) -> Arrays:
    """Fill a resized step with the start of its sequence, and then the other steps' tokens. Its rows are alike."""
    step, tokens, cache = steps[number], resized[IDS].shape[1], resized[PAST].shape[-2]
    text = np.concatenate([_text(own) for own in (*steps[number:], *steps[:number])])
    before = max(0, int(step[POSITION][0]))
    kept, past = min(before, cache - tokens), step[PAST]
    start = past.shape[-2] - before
    past = np.pad(past[..., start : start + kept, :], [(0, 0)] * (past.ndim - 2) + [(cache - kept, 0), (0, 0)])
    ids = np.tile(np.resize(text, tokens), (len(step[IDS]), 1))
    return resized | {IDS: ids, POSITION: np.full_like(step[POSITION], kept), PAST: past}
