"""Decode a detector's raw outputs into candidates, and pick the detections among them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pipeline.detection import final_boxes
from pipeline.detection.final_boxes import iou
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Array

_FORMS = {
    "yolov8": "[4 + classes, N]",
    "yolov5": "[N, 5 + classes]",
    "detr": "`logits` and `pred_boxes`",
    "rt-detr": "the same, with a sigmoid",
    "final": "`boxes`, `scores` and `labels`, or [N, 6]",
}
_DETR = ("logits", "pred_boxes")
KEPT_SCORE = 0.5  # by the pipeline of Transformers
LAYOUTS = tuple(_FORMS)
_SLACK = 1e-3  # a sigmoid that is approximated can leave its range by a rounding error


class Candidates(NamedTuple):
    corners: Array  # [count, 4]
    scores: Array  # [count, classes]


def layout_of(reference: Mapping[str, Array], output: str | None) -> str:
    if output is None and final_boxes.named_groups(reference):
        return "final"
    return "rt-detr" if output is None and set(_DETR) <= reference.keys() else "yolov8"


def check_layout(
    reference: Mapping[str, Array], layout: str, output: str | None, setting: tuple[str, ...], batched: bool = False
) -> None:
    """Refuse outputs that are not what the layout says. They would decode to boxes that match nothing."""
    names = list(_DETR) if layout.endswith("detr") else [output or next(iter(reference))]
    if missing := [name for name in names if name not in reference]:
        fault = f"there is no output '{missing[0]}'"
    elif not _has_the_axes([reference[name].shape for name in names], layout) or (
        batched and reference[names[0]].ndim != 3
    ):
        fault = "the axes do not fit"
    elif any((found.corners[:, 2:] < found.corners[:, :2]).any() for found in decode(reference, layout, output)):
        fault = "some boxes would have a negative size"
    elif any(
        ((found.scores < -_SLACK) | (found.scores > 1 + _SLACK)).any() for found in decode(reference, layout, output)
    ):
        fault = "the scores would not lie between 0 and 1"
    else:
        return
    has = ", ".join(f"{name} {list(array.shape)}" for name, array in reference.items())
    known = "; ".join(f"{name} is {form}" for name, form in _FORMS.items() if "yolo" in name or not batched)
    problem = f"the model gives {has}, which is not the layout {layout}: {fault}."
    advice = f"Choose another ({known}), or {'another `output`' if batched else 'write your own `compare`'}."
    raise BadSetting(setting, f"{problem} {advice}")


def _has_the_axes(shapes: list[tuple[int, ...]], layout: str) -> bool:
    if min(map(len, shapes)) < 2:
        return False
    if layout.endswith("detr"):
        return shapes[0][-1] > 1 and shapes[1] == (*shapes[0][:-1], 4)
    return shapes[0][-2] > 4 if layout == "yolov8" else shapes[0][-1] > 5


def softmax(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=-1, keepdims=True))


def sigmoid(logits: Array) -> Array:
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "softmax": softmax,
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "none": np.asarray,
}


def layout_of_queries(outputs: Mapping[str, Array], labels: int) -> str:
    """A DETR has one more class, for no object, and gives a query one label. Its successors score each alone."""
    return "rt-detr" if outputs["logits"].shape[-1] == labels else "detr"


def decode(outputs: Mapping[str, Array], layout: str, output: str | None) -> Iterator[Candidates]:
    if layout == "detr":
        logits, centres = outputs["logits"].astype(np.float64), outputs["pred_boxes"]
        scores = softmax(logits)[..., :-1]  # the last class is "no object"
    elif layout == "rt-detr":
        scores, centres = sigmoid(outputs["logits"].astype(np.float64)), outputs["pred_boxes"]
    else:
        rows = outputs[output or next(iter(outputs))].astype(np.float64)
        rows = rows.swapaxes(-1, -2) if layout == "yolov8" else rows
        centres, scores = rows[..., :4], rows[..., 4:] if layout == "yolov8" else rows[..., 5:] * rows[..., 4:5]
    corners = np.concatenate(
        [centres[..., :2] - centres[..., 2:] / 2, centres[..., :2] + centres[..., 2:] / 2], axis=-1
    )
    return map(Candidates, corners.reshape(-1, *corners.shape[-2:]), scores.reshape(-1, *scores.shape[-2:]))


def detections(
    candidates: Candidates, min_score: float, nms_iou: float, most: int | None = None, class_agnostic: bool = False
) -> Iterator[tuple[int, int, float]]:
    """Greedy NMS within each class, on the best `most` candidates. Yield each detection's row, label and score."""
    labels, scores = candidates.scores.argmax(axis=1), candidates.scores.max(axis=1)
    left = np.argsort(-scores, kind="stable")[: int((scores >= min_score).sum())][:most]
    while left.size:
        best, left = left[0], left[1:]
        yield int(best), int(labels[best]), float(scores[best])
        are_rivals = (labels[left] == labels[best]) | class_agnostic
        left = left[~are_rivals | (iou(candidates.corners[best], candidates.corners[left]) <= nms_iou)]
