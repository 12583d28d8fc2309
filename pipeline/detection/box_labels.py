"""Read COCO or YOLO labels, as boxes in the pixels of the model's input."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from pipeline.config.model import DataSettings
from pipeline.data import folders, images
from pipeline.data.arrays import UNNAMED
from pipeline.data.feeds import LABELS, Dataset, Feed
from pipeline.detection import coco_file
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Array

COLUMNS = 6  # x1, y1, x2, y2, the class, and 1 for a crowd. A row whose class is -1 only pads
_MOST = 0.9  # of the lines
_USUAL_BACKGROUND = 0.1  # the share of images with no objects


class _Line(NamedTuple):
    place: str
    label: float
    numbers: Array


class _Boxes(NamedTuple):
    rows: list[list[float]]  # with corners from 0 to 1
    size: tuple[int, int] | None = None  # the image's, where the labels state it


def dataset(settings: DataSettings) -> Dataset:
    """Return a folder's images with their boxes."""

    def with_labels() -> Iterator[Feed]:
        boxes = read(settings, folders.sample_files(settings))
        for feed in Dataset(settings).feeds():
            labels = padded(itertools.islice(boxes, feed.arrays[UNNAMED].shape[0]))
            yield Feed(feed.origin, {**feed.arrays, LABELS: labels})

    return Dataset(settings, reader=with_labels)


def read(settings: DataSettings, files: list[Path]) -> Iterator[Array]:
    """Yield each image's rows. One that the labels lack has no objects, as in YOLO's training."""
    assert settings.images
    for file, boxes in _by_image(settings, files).items():
        rows, size = np.array(boxes.rows if boxes else [], float).reshape(-1, COLUMNS), images.opened(file, "L").size
        if boxes and boxes.size == size[::-1] != size:
            problem = (
                f"{settings.labels} swaps the width and height of {file}, which is {size[0]} by {size[1]} upright."
            )
            raise BadSetting(("labels",), f"{problem} Give its size and boxes as they are after its EXIF rotation.")
        gain, offset = images.placement(size, settings.images)
        rows[:, :4] = rows[:, :4] * np.tile(np.multiply(size, gain), 2) + np.tile(offset, 2)
        yield rows.astype(np.float32)


def left_out(settings: DataSettings) -> str | None:
    """Describe the images that the labels lack, if those are too many to be taken for background."""
    found = _by_image(settings, folders.sample_files(settings)) if settings.labels else {}
    lacking = [file for file, boxes in found.items() if not boxes]
    if len(lacking) <= _USUAL_BACKGROUND * len(found):
        return None
    return (
        f"{settings.labels} lacks {len(lacking)} of {len(found)} images, such as {lacking[0]}, so they count as "
        "having no objects. Check the names. If that is right, give each an empty file or an entry."
    )


def padded(each: Iterable[Array]) -> Array:
    most = max(1, *map(len, each := list(each)))
    return np.stack([np.pad(rows, [(0, most - len(rows)), (0, 0)], constant_values=-1) for rows in each])


def yolo_file(labels: Path, folder: Path, image: Path) -> Path:
    """Return where the labels of one of a folder's images would be."""
    return labels / image.relative_to(folder).with_suffix(".txt")


def _by_image(settings: DataSettings, files: list[Path]) -> dict[Path, _Boxes | None]:
    labels, data = Path(str(settings.labels)), Path(str(settings.data))
    folder = data if data.is_dir() else data.parent
    if labels.is_dir():
        found = _yolo({file: yolo_file(labels, folder, file) for file in files})
    else:
        names = _paired(files, folder, entries := _coco(labels))
        found = {file: entries[names[file]] if file in names else None for file in files}
    if not any(found.values()):
        raise BadSetting(("labels",), f"{labels} names none of the images, such as {files[0].name}. Correct the path.")
    return found


def _yolo(files: dict[Path, Path]) -> dict[Path, _Boxes | None]:
    """Read each image's file. A line is a box, a polygon, or a box with keypoints."""
    lines = {image: list(_yolo_lines(file)) if file.is_file() else None for image, file in files.items()}
    longer = [line for own in lines.values() for line in own or () if len(line.numbers) > 4]
    # Only all lines together tell keypoints from polygons.
    alike = len({len(line.numbers) for line in longer}) == 1
    with_visibility = alike and all(_has_visibility(line.numbers) for line in longer)
    if alike and not with_visibility and np.mean([_could_be_a_pose(line.numbers) for line in longer]) >= _MOST:
        problem = f"{longer[0].place} may be a box with keypoints, or a polygon."
        raise BadSetting(("labels",), f"{problem} Give each line only its class, x, y, width and height.")
    return {
        image: None if own is None else _Boxes([_yolo_row(line, 4 if with_visibility else None) for line in own])
        for image, own in lines.items()
    }


def _yolo_lines(file: Path) -> Iterator[_Line]:
    for number, line in enumerate(file.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
        if line.strip():
            try:
                label, *numbers = map(float, line.split())
            except ValueError:
                raise _no_box(f"{file}:{number}") from None
            yield _Line(f"{file}:{number}", label, np.array(numbers))


def _no_box(place: str) -> BadSetting:
    problem = f"{place} is not a class and the x, y, width and height of a box, from 0 to 1."
    return BadSetting(("labels",), f"{problem} Correct it, and save it as UTF-8.")


def _has_visibility(numbers: Array) -> bool:
    return (len(numbers) - 4) % 3 == 0 and bool(np.isin(numbers[6::3], (0, 1, 2)).all())


def _could_be_a_pose(numbers: Array) -> bool:
    """Whether the first four numbers are a box in the image, around most of the points that follow."""
    if len(numbers) % 2:
        return False
    centre, size, *points = numbers.reshape(-1, 2)
    inside = [(abs(point - centre) <= 0.6 * size).all() for point in points if point.any()]  # 0 0 is not visible
    return bool((abs(centre - 0.5) + size / 2 <= 0.51).all() and 2 * sum(inside) >= len(inside))


def _yolo_row(line: _Line, count: int | None) -> list[float]:
    """Three or more points are a polygon, whose bounds are the box."""
    numbers = line.numbers[:count]
    is_class = line.label >= 0 and line.label.is_integer()
    if not is_class or len(numbers) % 2 or len(numbers) < 4 or not (abs(numbers - 0.5) <= 0.51).all():
        raise _no_box(line.place)
    if len(points := numbers.reshape(-1, 2)) == 2:
        points = points[0] + np.outer([-0.5, 0.5], points[1])
    return [*points.min(axis=0), *points.max(axis=0), line.label, 0]


def _coco(labels: Path) -> dict[str, _Boxes]:
    record = coco_file.read(labels)
    described = {image.id: image for image in record.images}
    found = {image.file_name: _Boxes([], (image.width, image.height)) for image in record.images}
    classes = record.classes()
    for entry in record.annotations:
        (x, y, width, height), image = entry.bbox, described[entry.image_id]
        corners = np.divide([x, y, x + width, y + height], [image.width, image.height] * 2)
        found[image.file_name].rows.append([*corners, classes[entry.category_id], bool(entry.iscrowd)])
    return found


def _paired(files: list[Path], folder: Path, names: Iterable[str]) -> dict[Path, str]:
    """Give each image the `file_name` that ends most like its path. Either may have more folders in front."""
    own = {file: file.absolute().parts for file in files}
    stated = {name: PureWindowsPath(name).parts for name in names}  # which takes either slash
    pairs = {}
    for depth in range(max(map(len, stated.values()), default=0), 0, -1):
        groups: dict[tuple[str, ...], tuple[list[Path], list[str]]] = defaultdict(lambda: ([], []))
        for file, parts in own.items():
            groups[parts[-depth:]][0].append(file)
        for name, parts in stated.items():
            groups[parts[-depth:]][1].append(name)
        for alike, entries in filter(all, groups.values()):
            lengths = *(len(file.relative_to(folder).parts) for file in alike), *(len(stated[n]) for n in entries)
            if depth < min(lengths):
                continue  # they are in different folders
            if len(lengths) > 2:
                problem = (
                    f"{', '.join(entries[:2])} cannot be matched one to one with {', '.join(map(str, alike[:2]))}."
                )
                raise BadSetting(("labels",), f"{problem} Make each `file_name` the image's path below {folder}.")
            pairs[alike[0]] = entries[0]
            del own[alike[0]], stated[entries[0]]
    return pairs
