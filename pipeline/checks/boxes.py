"""Compare detectors by the boxes that they find: `validate: {compare: "pipeline.checks.boxes:match"}`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pipeline.errors import BadSetting, suggest
from pipeline.runtime.manifest import Array

__all__ = ["match"]

LAYOUTS = ("yolov8", "yolov5", "detr")


class _Candidates(NamedTuple):
    corners: Array  # [count, 4]
    scores: Array  # [count, classes]


def match(
    outputs: Mapping[str, Array],
    reference: Mapping[str, Array],
    *,
    layout: str = "yolov8",
    output: str | None = None,
    min_score: float = 0.25,
    nms_iou: float = 0.65,
    match_iou: float = 0.9,
    score_margin: float = 0.05,
) -> float | None:
    """Return the share of detections that have no partner on the other side, in the worst image.

    Detections are what is left after NMS. A partner has the same class, an overlap of `match_iou` and a score within
    `score_margin`. It may be one that its own side dropped, so a box that sits on a threshold, or two that tie in
    NMS, do not fail an honest engine. A batch in which neither side finds anything gives None.
    """
    if layout not in LAYOUTS:
        raise BadSetting(("validate", "compare_args", "layout"), f"unknown layout. {suggest(layout, LAYOUTS)}")
    shares = []
    for got, want in zip(_decode(outputs, layout, output), _decode(reference, layout, output), strict=True):
        matched = [
            bool(
                ((_iou(box, other.corners) >= match_iou) & (abs(other.scores[:, label] - score) <= score_margin)).any()
            )
            for side, other in ((got, want), (want, got))
            for box, label, score in _detections(side, min_score, nms_iou)
        ]
        if matched:
            shares.append(matched.count(False) / len(matched))
    return max(shares, default=None)


def _decode(outputs: Mapping[str, Array], layout: str, output: str | None) -> Iterator[_Candidates]:
    if layout == "detr":
        logits, centres = outputs["logits"].astype(np.float64), outputs["pred_boxes"]
        odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
        scores = (odds / odds.sum(axis=-1, keepdims=True))[..., :-1]  # the last class is "no object"
    else:
        rows = outputs[output or next(iter(outputs))].astype(np.float64)
        rows = rows.swapaxes(-1, -2) if layout == "yolov8" else rows
        centres, scores = rows[..., :4], rows[..., 4:] if layout == "yolov8" else rows[..., 5:] * rows[..., 4:5]
    corners = np.concatenate(
        [centres[..., :2] - centres[..., 2:] / 2, centres[..., :2] + centres[..., 2:] / 2], axis=-1
    )
    return map(_Candidates, corners.reshape(-1, *corners.shape[-2:]), scores.reshape(-1, *scores.shape[-2:]))


def _detections(candidates: _Candidates, min_score: float, nms_iou: float) -> Iterator[tuple[Array, int, float]]:
    """Greedy NMS within each class."""
    labels, scores = candidates.scores.argmax(axis=1), candidates.scores.max(axis=1)
    left = np.argsort(-scores, kind="stable")[: int((scores >= min_score).sum())]
    while left.size:
        best, left = left[0], left[1:]
        yield candidates.corners[best], int(labels[best]), float(scores[best])
        left = left[
            (labels[left] != labels[best]) | (_iou(candidates.corners[best], candidates.corners[left]) <= nms_iou)
        ]


def _iou(box: Array, others: Array) -> Array:
    overlap = np.clip(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0, None).prod(axis=1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - overlap
    return np.asarray(overlap / np.maximum(union, 1e-12))
