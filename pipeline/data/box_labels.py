"""Read COCO or YOLO labels, as boxes in the pixels of the model's input."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from pipeline.config.model import Images
from pipeline.data import images
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Array

COLUMNS = 6  # x1, y1, x2, y2, the class, and 1 for a crowd. A row whose class is -1 only pads
_Reader = Callable[[Path], Array | None]  # an image's rows, with corners from 0 to 1; None if the labels lack it


def read(labels: Path, folder: Path, files: list[Path], settings: Images) -> Iterator[Array]:
    """Yield each image's rows. One that the labels lack has no objects, as in YOLO's training."""
    reader = _yolo(labels, folder) if labels.is_dir() else _coco(labels, folder)
    found = list(map(reader, files))
    if all(rows is None for rows in found):
        raise BadSetting(("labels",), f"{labels} names none of the images, such as {files[0].name}. Correct the path.")
    for file, rows in zip(files, found, strict=True):
        rows, size = np.zeros((0, COLUMNS)) if rows is None else rows, images.opened(file, "L").size
        gain, offset = images.placement(size, settings)
        rows[:, :4] = rows[:, :4] * np.tile(np.multiply(size, gain), 2) + np.tile(offset, 2)
        yield rows.astype(np.float32)


def padded(each: Iterable[Array]) -> Array:
    most = max(1, *map(len, each := list(each)))
    return np.stack([np.pad(rows, [(0, most - len(rows)), (0, 0)], constant_values=-1) for rows in each])


def _yolo(labels: Path, folder: Path) -> _Reader:
    def of_image(image: Path) -> Array | None:
        if not (
            file := labels / image.relative_to(folder if folder.is_dir() else folder.parent).with_suffix(".txt")
        ).is_file():
            return None
        rows = []
        for number, line in enumerate(file.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
            try:
                rows += [_yolo_row(*map(float, line.split()))] if line.strip() else []
            except (TypeError, ValueError):
                problem = f"{file}:{number} is not a class and the x, y, width and height of a box, from 0 to 1."
                raise BadSetting(("labels",), f"{problem} Correct it, and save it as UTF-8.") from None
        return np.reshape(rows, (-1, COLUMNS))

    return of_image


def _yolo_row(label: float, x: float, y: float, width: float, height: float) -> list[float]:
    if label < 0 or label % 1 or not all(-0.01 <= number <= 1.01 for number in (x, y, width, height)):
        raise ValueError
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2, label, 0]


def _coco(labels: Path, folder: Path) -> _Reader:
    """The classes are numbered from 0 in the order of their ids, as a YOLO that was trained on them has them."""
    try:
        record = json.loads(labels.read_bytes())
        classes = {own: number for number, own in enumerate(sorted(entry["id"] for entry in record["categories"]))}
        described = {entry["id"]: entry for entry in record["images"]}
        rows: dict[str, list[list[float]]] = {entry["file_name"]: [] for entry in described.values()}
        for entry in record["annotations"]:
            (x, y, width, height), image = entry["bbox"], described[entry["image_id"]]
            corners = np.divide([x, y, x + width, y + height], [image["width"], image["height"]] * 2)
            rows[image["file_name"]].append([*corners, classes[entry["category_id"]], entry.get("iscrowd", 0)])
    except (ValueError, KeyError, TypeError) as error:
        problem = f"{labels} is no COCO file with images, annotations and categories ({error!r})."
        raise BadSetting(("labels",), f"{problem} Give such a file, or a folder of YOLO files.") from None
    by_name = {Path(name.replace("\\", "/")).name: own for name, own in rows.items()}

    def of_image(image: Path) -> Array | None:
        found = rows.get(image.relative_to(folder).as_posix(), by_name.get(image.name))
        return None if found is None else np.array(found, float).reshape(-1, COLUMNS)

    return of_image
