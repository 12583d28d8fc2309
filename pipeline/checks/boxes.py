"""Compare detectors by the boxes that they find: `validate: {compare: "pipeline.checks.boxes:match"}`."""

from __future__ import annotations

from collections.abc import Mapping

from pipeline.detection import final_boxes
from pipeline.detection.boxes import LAYOUTS, check_layout, decode, detections, layout_of
from pipeline.detection.final_boxes import iou
from pipeline.errors import BadSetting, suggest
from pipeline.runtime.manifest import Array

__all__ = ["match"]


def match(
    outputs: Mapping[str, Array],
    reference: Mapping[str, Array],
    *,
    layout: str | None = None,
    output: str | None = None,
    min_score: float | None = None,
    nms_iou: float = 0.65,
    match_iou: float = 0.9,
    score_margin: float = 0.05,
) -> float | None:
    """Return the share of detections that have no partner on the other side, in the worst image.

    Detections are what is left after NMS. A partner has the same class, an overlap of `match_iou` and a score within
    `score_margin`. It may be one that its own side dropped, so a box that sits on a threshold, or two that tie in
    NMS, do not fail an honest engine. A batch in which neither side finds anything gives None.
    """
    layout = layout or layout_of(reference, output)
    if layout not in LAYOUTS:
        raise BadSetting(("validate", "compare_args", "layout"), f"unknown layout. {suggest(layout, LAYOUTS)}")
    if layout == "final":
        return final_boxes.unmatched(outputs, reference, output, min_score or 0, match_iou, score_margin)
    check_layout(reference, layout, output, ("validate", "compare_args", "layout"))
    shares = []
    for got, want in zip(decode(outputs, layout, output), decode(reference, layout, output), strict=True):
        matched = []
        for side, other in ((got, want), (want, got)):
            for row, label, score in detections(side, 0.25 if min_score is None else min_score, nms_iou):
                alike = abs(other.scores[:, label] - score) <= score_margin
                matched.append(bool((alike & (iou(side.corners[row], other.corners) >= match_iou)).any()))
        if matched:
            shares.append(matched.count(False) / len(matched))
    return max(shares, default=None)
