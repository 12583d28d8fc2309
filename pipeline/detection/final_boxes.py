"""Compare detectors that have done their own NMS, and give their boxes in any order and number."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Array

_SETTING = ("validate", "compare_args", "layout")
_SCORE, _LABEL = 4, 5  # the columns after the corners


def named_groups(outputs: Mapping[str, Array]) -> list[str]:
    """Return what stands before each `boxes` that has `scores`: torchvision gives one such group for each image."""
    stems = (name.removesuffix("boxes") for name in outputs if name.endswith("boxes"))
    return [stem for stem in stems if f"{stem}scores" in outputs]


def images(outputs: Mapping[str, Array], output: str | None, setting: tuple[str, ...] = _SETTING) -> Iterator[Array]:
    """Yield each image's rows of x1, y1, x2, y2, score and label, without those that only pad it."""
    tables = []
    for stem in () if output else named_groups(outputs):
        scores = outputs[f"{stem}scores"]
        labels = outputs.get(f"{stem}labels", outputs.get(f"{stem}classes", np.zeros_like(scores)))
        tables.append(np.concatenate([outputs[f"{stem}boxes"], scores[..., None], labels[..., None]], axis=-1))
    for table in tables or [outputs[output or next(iter(outputs))]]:
        if table.ndim not in (2, 3) or table.shape[-1] != 6:
            problem = f"final boxes are `boxes`, `scores` and `labels`, or one [N, 6] array, not {list(table.shape)}."
            raise BadSetting(setting, f"{problem} Choose another layout or `output`.")
        for rows in (table if table.ndim == 3 else table[None]).astype(np.float64):
            yield rows[rows[:, _SCORE] > 0]


def unmatched(
    outputs: Mapping[str, Array],
    reference: Mapping[str, Array],
    output: str | None,
    min_score: float,
    match_iou: float,
    score_margin: float,
) -> float | None:
    """Return the share of boxes with no partner, in the worst image.

    A model cuts its list at a score or a count, so the last boxes of two long and honest lists differ. A box with no
    partner does not count if it is in the last twentieth of its list, within a tenth of `score_margin` of the end.
    """
    shares = []
    for got, want in zip(images(outputs, output), images(reference, output), strict=True):
        matched = []
        for side, other in ((got, want), (want, got)):
            cut = min(side[:, _SCORE].min(), other[:, _SCORE].min()) if len(side) and len(other) else -np.inf
            for place, row in enumerate(side[np.argsort(side[:, _SCORE])]):
                if row[_SCORE] < min_score:
                    continue
                alike = (other[:, _LABEL] == row[_LABEL]) & (abs(other[:, _SCORE] - row[_SCORE]) <= score_margin)
                same = (iou(row[:4], other[:, :4]) >= match_iou) | np.isclose(other[:, :4], row[:4]).all(axis=1)
                is_last = place < len(side) // 20 and row[_SCORE] <= cut + score_margin / 10
                if (found := bool((alike & same).any())) or not is_last:
                    matched.append(found)
        if matched:
            shares.append(matched.count(False) / len(matched))
    return max(shares, default=None)


def iou(box: Array, others: Array) -> Array:
    overlap = np.clip(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0, None).prod(axis=1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - overlap
    return np.asarray(overlap / np.maximum(union, 1e-12))
