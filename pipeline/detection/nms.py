"""`postprocess.nms` on the host: the source model's detections, and how far an engine's are from them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from pipeline.config.engine import Nms
from pipeline.data.interface import Interface
from pipeline.detection import boxes
from pipeline.detection.final_boxes import iou
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Array, Arrays, Tensor

BOXES = "boxes"
CANDIDATES = "nms/candidates"  # beside the source model's detections: the output that they were picked from
_SAME = 1e-4  # a box with no area does not overlap itself


def settings_of(interface: Interface) -> Nms | None:
    return Nms.model_validate(interface.nms) if interface.nms else None


def engine_interface(interface: Interface, settings: Nms | None) -> Interface:
    """Return the interface of an engine that ends in this NMS."""
    if settings is None:
        return interface
    if interface.state:
        raise BadSetting(("postprocess", "nms"), "this replaces the outputs, and `state` needs them. Remove one.")
    output, rows, most = settings.output or interface.outputs[0].name, interface.batch or -1, settings.max_detections
    outputs = (
        Tensor(BOXES, "float32", (rows, most, 4)),
        Tensor("scores", "float32", (rows, most)),
        Tensor("labels", "int32", (rows, most)),
        Tensor("count", "int32", (rows,)),
        Tensor("truncated", "bool", (rows,)),
    )
    if taken := {t.name for t in outputs} & {t.name for t in interface.inputs}:
        raise BadSetting(("postprocess", "nms"), f"this adds the output '{min(taken)}'. Rename the input of that name.")
    return replace(interface, outputs=outputs, nms={**settings.model_dump(mode="json"), "output": output})


def ending(run: Callable[[Arrays], Arrays], interface: Interface) -> Callable[[Arrays], Arrays]:
    """Add the engine's NMS, if it has one, to a model or a graph that has none."""
    settings = settings_of(interface)
    return run if settings is None else lambda feed: apply(run(feed), settings)


def apply(outputs: Arrays, settings: Nms) -> Arrays:
    """Do to the model's outputs what the engine does."""
    boxes.check_layout(outputs, settings.layout, settings.output, ("postprocess", "nms", "layout"), batched=True)
    most, raw = settings.max_detections, outputs[str(settings.output)]
    table, count, is_cut = np.zeros((len(raw), most, 6), np.float32), np.zeros(len(raw), np.int32), []
    for image, found in enumerate(boxes.decode(outputs, settings.layout, settings.output)):
        picks = boxes.detections(
            found, _above(settings.min_score), settings.iou, settings.max_candidates, settings.class_agnostic
        )
        rows = [[*found.corners[row], score, label] for row, label, score in itertools.islice(picks, most + 1)]
        count[image] = min(len(rows), most)
        table[image, : count[image]] = np.reshape(rows[:most], (-1, 6))
        above = (found.scores.max(axis=1) >= _above(settings.min_score)).sum()
        is_cut.append(len(rows) > most or above > settings.max_candidates)
    named = {BOXES: table[..., :4], "scores": table[..., 4], "labels": table[..., 5].astype(np.int32)}
    return {**named, "count": count, "truncated": np.array(is_cut), CANDIDATES: raw}


def _above(score: float) -> float:
    """The engine compares in float32, and a candidate's score must be greater."""
    return float(np.nextafter(np.float32(score), np.float32(2)))


def error(outputs: Arrays, wanted: Arrays, settings: Nms) -> float:
    """Return the least change to the source's candidates for which NMS could give the engine's detections.

    A change is one of a score, of an overlap, or of a corner as a share of its box's longer side. So a box that sits on
    a threshold, or two that nearly tie, cost only the little that decided between them.
    """
    if CANDIDATES not in wanted:  # both are an engine's
        pairs = zip(_lists(outputs), _lists(wanted), strict=True)
        return max(_missed(a, _as_candidates(b), settings, True) for pair in pairs for a, b in (pair, pair[::-1]))
    worst, decoded = _miscounted(outputs), boxes.decode(wanted, settings.layout, CANDIDATES)
    for rows, found, is_cut in zip(_lists(outputs), decoded, outputs["truncated"], strict=True):
        worst = max(worst, _invented(rows, found, settings), _missed(rows, found, settings, is_cut))
        if is_cut and len(rows) < settings.max_detections:  # then there must have been too many candidates
            worst = max(worst, settings.min_score - _left_out(found, settings).max(initial=-1))
    return float(worst)


def _left_out(found: boxes.Candidates, settings: Nms) -> Array:
    """Return the scores of the boxes after the best `max_candidates`."""
    return np.asarray(-np.sort(-found.scores.max(axis=1))[settings.max_candidates :])


def _lists(outputs: Arrays) -> Iterator[Array]:
    """Yield each image's rows of x1, y1, x2, y2, score and label."""
    table = np.concatenate([outputs[BOXES], outputs["scores"][..., None], outputs["labels"][..., None]], axis=-1)
    return (rows[:count].astype(np.float64) for rows, count in zip(table, outputs["count"], strict=True))


def _as_candidates(rows: Array) -> boxes.Candidates:
    return boxes.Candidates(rows[:, :4], rows[:, 4:5] * (rows[:, 5:] == np.arange(rows[:, 5].max(initial=0) + 1)))


def _miscounted(outputs: Arrays) -> float:
    """The scores must fall, and be zero after `count`."""
    scores = outputs["scores"].astype(np.float64)
    beyond = scores[np.arange(scores.shape[1]) >= outputs["count"][:, None]]
    return float(max(abs(beyond).max(initial=0), np.diff(scores).max(initial=0)))


def _invented(rows: Array, found: boxes.Candidates, settings: Nms) -> float:
    """Each detection must be one of the candidates, and overlap no better detection."""
    best, worst = found.scores.max(axis=1), 0.0
    for place, row in enumerate(rows):
        if not 0 <= row[5] < found.scores.shape[1]:
            return 1.0
        scores, better = found.scores[:, int(row[5])], rows[:place]
        moved = _distance(row[:4], found.corners)
        nearest = np.max([moved, abs(scores - row[4]), (best - scores) / 2, settings.min_score - scores], axis=0).min()
        rivals = better[(better[:, 5] == row[5]) | settings.class_agnostic]
        worst = max(worst, nearest, iou(row[:4], rivals[:, :4]).max(initial=0) - settings.iou)
    return float(worst)


def _missed(rows: Array, found: boxes.Candidates, settings: Nms, is_cut: bool) -> float:
    """Each candidate must be a detection, be dropped by a better one, or be too weak for a list that `is_cut`."""
    best = found.scores.max(axis=1)
    limits = [*rows[settings.max_detections - 1 :, 4], *_left_out(found, settings)[:1]] if is_cut else []
    counted = best > (cut := max([settings.min_score, *limits]))
    corners, scores, best = found.corners[counted], found.scores[counted], best[counted]
    least = best - cut
    for row in rows:
        own = best if settings.class_agnostic else scores[:, int(row[5]) : int(row[5]) + 1].sum(axis=1)
        apart = np.where(_distance(row[:4], corners) < _SAME, 0, settings.iou - iou(row[:4], corners))
        least = np.minimum(least, np.max([apart, best - row[4], (best - own) / 2], axis=0))
    return float(least.max(initial=0))


def _distance(box: Array, others: Array) -> Array:
    """Return how far each box's corners are from those of `box`, as a share of its longer side."""
    return np.asarray(abs(others - box).max(axis=1) / np.maximum((others[:, 2:] - others[:, :2]).max(axis=1), 1e-12))
