"""Turn an engine's outputs into one answer for each sample, as the model's own library does."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.config.model import Images
from pipeline.detection import boxes, drawing
from pipeline.errors import InputError, PipelineError
from pipeline.runtime.manifest import Array, Arrays, Manifest
from pipeline.tasks.processors import Pretrained
from pipeline.tasks.routes import Rows

Answer = Any
TOP_K = 10
_YOLO_SCORE, _YOLO_IOU, _YOLO_MOST = 0.25, 0.7, 300  # the defaults of Ultralytics


class NoAnswer(InputError):
    """The engine's outputs are not those of its task."""


def facts_of(config: Any) -> dict[str, Any]:
    """Return the names of the classes, and how Transformers' pipelines turn logits into scores."""
    labels, kind = [name for _, name in sorted(config.id2label.items())], getattr(config, "problem_type", None)
    activation = "sigmoid" if kind == "multi_label_classification" or len(labels) == 1 else "softmax"
    activation = "none" if kind == "regression" and hasattr(config, "vocab_size") else activation
    return {"labels": labels, "activation": activation}


class Answers:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._images = Images.model_validate(manifest.preprocessing) if manifest.preprocessing else None

    @functools.cached_property
    def _facts(self) -> Mapping[str, Any]:
        """The folders of release 0.2 have no labels, so those come from the model that they name."""
        task = self._manifest.task
        if "labels" in task or "activation" in task or "location" not in task:
            return task
        try:
            return facts_of(Pretrained(task["location"], task["revision"]).config)
        except PipelineError as error:
            raise PipelineError(f"Engine '{self._manifest.name}' holds no labels. Build it again. {error}") from None

    def finisher(self, threshold: float | None, top_k: int | None) -> Callable[[Rows], list[Answer]]:
        manifest, axes = self._manifest, {tensor.name: len(tensor.shape) for tensor in self._manifest.outputs}
        if top_k is not None and top_k < 1:
            raise InputError(f"top_k is {top_k}. Give a count, or None for all labels.")
        if (name := manifest.task["name"]) == "embedding" and "embedding" in axes:
            return lambda rows: list(rows.outputs["embedding"].astype(np.float32, copy=False))
        if name == "reranking" and axes.get("logits") == 2:
            return self._scores
        if name == "classification" and axes.get("logits") == 2 and self._facts:
            return functools.partial(self._labels, top_k=top_k)
        if name == "detection" and {"logits", "pred_boxes"} <= axes.keys() and self._facts:
            return functools.partial(self._queries, threshold=boxes.KEPT_SCORE if threshold is None else threshold)
        if name == "detection" and self._images:
            return functools.partial(self._candidates, threshold=threshold)
        outputs = "; ".join(map(str, manifest.outputs))
        raise NoAnswer(f"Engine '{manifest.name}' gives {outputs}, which `predict` cannot read. Call the task itself.")

    @functools.cached_property
    def _names(self) -> list[str]:
        return list(map(str, self._facts.get("labels", ())))

    def _label(self, number: int) -> str:
        return self._names[number] if number < len(self._names) else str(number)

    def _activated(self, rows: Rows) -> Array:
        return boxes.ACTIVATIONS[self._facts["activation"]](rows.outputs["logits"].astype(np.float32, copy=False))

    def _scores(self, rows: Rows) -> list[Answer]:
        scores = self._activated(rows)
        return list(scores[:, 0].tolist() if scores.shape[1] == 1 else scores.astype(np.float32))

    def _labels(self, rows: Rows, top_k: int | None) -> list[Answer]:
        scores = self._activated(rows)
        count = min(top_k or scores.shape[1], scores.shape[1])
        best = np.sort(np.argpartition(-scores, count - 1)[:, :count])
        best = np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1), kind="stable"), 1)
        names = self._names if len(self._names) >= scores.shape[1] else list(map(self._label, range(scores.shape[1])))
        return [
            [{"label": names[number], "score": score} for number, score in zip(*own, strict=True)]
            for own in zip(best.tolist(), np.take_along_axis(scores, best, 1).tolist(), strict=True)
        ]

    def _queries(self, rows: Rows, threshold: float) -> list[Answer]:
        layout = boxes.layout_of_queries(rows.outputs, len(self._facts["labels"]))
        found = []
        for size, (corners, scores) in zip(rows.image_sizes, boxes.decode(rows.outputs, layout, None), strict=True):
            assert size
            is_kept = (scores > threshold) & (layout != "detr" or scores == scores.max(axis=1, keepdims=True))
            places = sorted(map(tuple, np.argwhere(is_kept).tolist()), key=lambda place: -scores[place])
            del places[len(scores) :]  # the library gives at most as many boxes as there are queries
            if self._images and self._images.resize not in ("stretch", "fit"):
                corners = drawing.in_image(corners * np.tile(self._images.size[::-1], 2), size, self._images)
            else:
                corners = corners * np.tile(size, 2)
            found.append(
                [
                    {"label": self._label(label), "score": float(scores[row, label]), "box": corners[row].tolist()}
                    for row, label in places
                ]
            )
        return found

    def _candidates(self, rows: Rows, threshold: float | None) -> list[Answer]:
        assert self._images
        has_nms = bool(self._manifest.postprocessing)
        least = threshold if threshold is not None else 0 if has_nms else _YOLO_SCORE
        every = drawing.in_images(
            rows.outputs if has_nms else _after_nms(rows.outputs, least), rows.image_sizes, self._images
        )
        return [
            [{**each, "label": self._label(each["label"])} for each in own if each["score"] >= least] for own in every
        ]


def _after_nms(outputs: Arrays, least: float) -> Arrays:
    if (raw := next(iter(outputs.values()))).shape[-1] == 6:  # the model needs none
        return outputs
    table = np.zeros((len(raw), _YOLO_MOST, 6))
    for rows, own in zip(table, raw, strict=True):
        if (likely := own[:, own[4:].max(axis=0) >= least]).size:
            found = next(boxes.decode({"likely": likely}, "yolov8", None))
            picks = itertools.islice(boxes.detections(found, least, _YOLO_IOU), _YOLO_MOST)
            for place, (row, label, score) in enumerate(picks):
                rows[place] = *found.corners[row], score, label
    return {"detections": table}
