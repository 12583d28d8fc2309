"""Turn a batch of an engine's outputs into one answer for each sample, as the model's own library does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config.model import Images
from pipeline.data import images
from pipeline.detection import boxes, drawing
from pipeline.errors import InputError
from pipeline.runtime.manifest import Array, Arrays, Manifest

Answer = Any
_YOLO_SCORE, _YOLO_IOU, _YOLO_MOST = 0.25, 0.7, 300  # the defaults of Ultralytics
_TRANSFORMERS_SCORE = 0.5


class NoAnswer(InputError):
    """The engine's outputs are not those of its task."""

    def __init__(self, manifest: Manifest) -> None:
        outputs = "; ".join(map(str, manifest.outputs))
        super().__init__(
            f"Engine '{manifest.name}' gives {outputs}, which `predict` cannot read. Call the task itself."
        )


def of(manifest: Manifest, outputs: Arrays, samples: Sequence[Any], threshold: float | None = None) -> list[Answer]:
    name = manifest.task["name"]
    if name == "embedding" and "embedding" in outputs:
        return list(outputs["embedding"].astype(np.float32, copy=False))
    if name == "classification" and "logits" in outputs and outputs["logits"].ndim == 2:
        scores = _ACTIVATIONS[manifest.task.get("activation", "softmax")](outputs["logits"].astype(np.float64))
        return [
            [{"label": _label(manifest, n), "score": float(own[n])} for n in np.argsort(-own, kind="stable").tolist()]
            for own in scores
        ]
    if name == "detection" and {"logits", "pred_boxes"} <= outputs.keys():
        found = _of_queries(manifest, outputs, samples, _TRANSFORMERS_SCORE if threshold is None else threshold)
    elif name == "detection" and manifest.preprocessing:
        final = outputs if manifest.postprocessing else _after_nms(outputs, threshold)
        least = threshold if threshold is not None else 0 if manifest.postprocessing else _YOLO_SCORE
        every = drawing.in_files(final, list(map(Path, samples)), Images.model_validate(manifest.preprocessing))
        found = [[each for each in own if each["score"] >= least] for own in every]
    else:
        raise NoAnswer(manifest)
    return [[{**each, "label": _label(manifest, each["label"])} for each in own] for own in found]


def _label(manifest: Manifest, number: int) -> str:
    labels = manifest.task.get("labels", ())
    return str(labels[number] if number < len(labels) else number)


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "softmax": boxes.softmax,
    "sigmoid": boxes.sigmoid,
    "none": np.asarray,
}


def _of_queries(
    manifest: Manifest, outputs: Arrays, samples: Sequence[Any], threshold: float
) -> list[list[drawing.Detection]]:
    """A DETR has one more class, for no object, and gives a query one label. Its successors score each by itself."""
    layout = "rt-detr" if outputs["logits"].shape[-1] == len(manifest.task.get("labels", ())) else "detr"
    found = []
    for sample, (corners, scores) in zip(samples, boxes.decode(outputs, layout, None), strict=True):
        size = np.tile(images.opened(Path(sample), "L").size, 2)
        is_kept = (scores > threshold) & (layout != "detr" or scores == scores.max(axis=1, keepdims=True))
        places = sorted(map(tuple, np.argwhere(is_kept).tolist()), key=lambda place: -scores[place])
        found.append(
            [
                drawing.Detection(label=label, score=float(scores[row, label]), box=(corners[row] * size).tolist())
                for row, label in places
            ]
        )
    return found


def _after_nms(outputs: Arrays, threshold: float | None) -> Arrays:
    if (raw := next(iter(outputs.values()))).shape[-1] == 6:  # the model needs none
        return outputs
    table = np.zeros((len(raw), _YOLO_MOST, 6))
    for rows, found in zip(table, boxes.decode(outputs, "yolov8", None), strict=True):
        picks = boxes.detections(found, _YOLO_SCORE if threshold is None else threshold, _YOLO_IOU)
        for place, (row, label, score) in enumerate(itertools.islice(picks, _YOLO_MOST)):
            rows[place] = *found.corners[row], score, label
    return {"detections": table}
