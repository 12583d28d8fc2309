"""`validate: {metric: coco}`: COCO's mAP over the overlaps 0.5 to 0.95, by pycocotools."""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.detection import boxes, final_boxes
from pipeline.detection.box_labels import COLUMNS
from pipeline.errors import BadSetting, require, suggest
from pipeline.runtime.manifest import Array, Arrays

_LAYOUTS = ("yolov8", "yolov5", "final")
_MOST_DETECTIONS, _MOST_CANDIDATES = 100, 3000
_SETTING = ("validate", "metric_args", "layout")


def mean_average_precision(
    outputs: Mapping[str, Sequence[Array]],
    labels: Sequence[Array],
    *,
    layout: str | None = None,
    output: str | None = None,
    min_score: float = 0.001,
    nms_iou: float = 0.7,
) -> float:
    """Each image's labels are rows of x1, y1, x2, y2, the class, and 1 for a crowd. Raw outputs get NMS first."""
    truth: list[dict[str, Any]] = []
    found: list[dict[str, Any]] = []
    for image, rows in enumerate(labels):
        if np.ndim(rows) != 2 or rows.shape[1] != COLUMNS:
            problem = f"mAP needs boxes, and a sample's labels have the shape {list(np.shape(rows))}."
            raise BadSetting(("validate", "metric"), f"{problem} Set the model's `labels` to COCO or YOLO files.")
        truth += [_entry(image, row[:4], row[4]) | {"iscrowd": int(row[5])} for row in rows if row[4] >= 0]
        own = {name: samples[image][None] for name, samples in outputs.items()}
        detections = _detections(own, layout or _layout_of(own, output), output, min_score, nms_iou)
        found += [_entry(image, row[:4], row[5]) | {"score": float(row[4])} for row in detections]
    if not (truth and found):
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        sides = (_dataset(side, len(labels), {e["category_id"] for e in truth}) for side in (truth, found))
        evaluation = require("pycocotools.cocoeval", extra="detection").COCOeval(*sides, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return max(float(evaluation.stats[0]), 0.0)


def _layout_of(outputs: Arrays, output: str | None) -> str:
    shape = outputs.get(output or "", next(iter(outputs.values()))).shape
    return "final" if shape[-1] == 6 and shape[-2] <= 300 else boxes.layout_of(outputs, output)


def _detections(outputs: Arrays, layout: str, output: str | None, min_score: float, nms_iou: float) -> Array:
    if layout not in _LAYOUTS:
        raise BadSetting(_SETTING, f"mAP needs boxes in pixels, which {layout} lacks. {suggest(layout, _LAYOUTS)}")
    if layout == "final":
        return next(final_boxes.images(outputs, output, _SETTING))
    boxes.check_layout(outputs, layout, output, _SETTING, batched=True)
    found = next(boxes.decode(outputs, layout, output))
    picks = itertools.islice(boxes.detections(found, min_score, nms_iou, _MOST_CANDIDATES), _MOST_DETECTIONS)
    return np.array([[*found.corners[row], score, label] for row, label, score in picks])


def _entry(image: int, corners: Array, label: float) -> dict[str, Any]:
    x1, y1, x2, y2 = map(float, corners)
    box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
    return {"image_id": image, "category_id": int(label), "iscrowd": 0, **box}


def _dataset(entries: list[dict[str, Any]], images: int, classes: set[int]) -> Any:
    dataset = require("pycocotools.coco", extra="detection").COCO()
    dataset.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in sorted(classes)],
        "annotations": [{**entry, "id": number} for number, entry in enumerate(entries, 1)],  # 0 means no match
    }
    dataset.createIndex()
    return dataset
