"""Label files as annotation tools write them."""

import json

import numpy as np
import pytest
from PIL import Image

from pipeline.config.model import DataSettings
from pipeline.detection import box_labels
from pipeline.errors import BadSetting

IMAGES = {"size": [20, 40], "resize": "stretch", "layout": "nchw", "scale": 1}
CAMERAS = ["a/0.png", "b/0.png"]


def read(folder, files, labels):
    for name in files:
        (file := folder / "val" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 20)).save(file)
    settings = DataSettings(data=str(folder / "val"), labels=str(labels), images=IMAGES)
    return list(box_labels.read(settings, [folder / "val" / name for name in files]))


def coco(folder, names, categories=None, size=(40, 20), **annotation):
    """Each image has one box, whose class is the image's number."""
    record = {
        "images": [{"id": n, "file_name": name, "width": size[0], "height": size[1]} for n, name in enumerate(names)],
        "categories": categories or [{"id": n + 1} for n in range(len(names))],
        "annotations": [
            {"image_id": n, "bbox": [1, 2, 3, 4], "category_id": n + 1, **annotation} for n in range(len(names))
        ],
    }
    (file := folder / "coco.json").write_text(json.dumps(record))
    return file


@pytest.mark.parametrize(
    ("files", "names", "classes"),
    [
        (CAMERAS, ["b/0.png", "a/0.png"], [[1], [0]]),
        (CAMERAS, ["images/a/0.png", "images/b/0.png"], [[0], [1]]),
        (CAMERAS, ["a\\0.png", "C:\\data\\b\\0.png"], [[0], [1]]),
        (CAMERAS, ["a/0.png", "c/0.png"], [[0], []]),
        (["0.png", "a/0.png"], ["./0.png", "a/0.png"], [[0], [1]]),
        (["0.png"], ["train/0.png", "val/0.png"], [[1]]),
        (["a/0.png", "b/1.png"], ["0.png", "1.png"], [[0], [1]]),
    ],
)
def test_each_image_gets_the_coco_entry_that_ends_like_its_path(tmp_path, files, names, classes):
    assert [rows[:, 4].tolist() for rows in read(tmp_path, files, coco(tmp_path, names))] == classes


@pytest.mark.parametrize(("files", "names"), [(CAMERAS, ["0.png"]), (["0.png"], CAMERAS)])
def test_names_that_could_mean_several_images_are_refused(tmp_path, files, names):
    with pytest.raises(BadSetting, match="cannot be matched one to one"):
        read(tmp_path, files, coco(tmp_path, names))


@pytest.mark.parametrize(("parent", "label"), [("shapes", 0), ("other", 1), (None, 1)])
def test_a_category_that_is_only_the_parent_of_the_others_is_no_class(tmp_path, parent, label):
    categories = [{"id": 0, "name": "shapes"}, {"id": 1, "name": "disc", "supercategory": parent}]
    (rows,) = read(tmp_path, ["0.png"], coco(tmp_path, ["0.png"], categories, iscrowd=None))
    np.testing.assert_allclose(rows, [[1, 2, 4, 6, label, 0]])


def test_labels_from_before_an_exif_rotation_are_refused(tmp_path):
    with pytest.raises(BadSetting, match=r"swaps the width and height of .*0\.png, which is 40 by 20"):
        read(tmp_path, ["0.png"], coco(tmp_path, ["0.png"], size=(20, 40)))


def test_a_yolo_polygon_counts_as_its_bounding_box(tmp_path):
    (tmp_path / "0.txt").write_text("2 0.25 0.5 0.75 0.25 0.5 0.75\n2 0.5 0.5 0.5 0.5\n")
    np.testing.assert_allclose(read(tmp_path, ["0.png"], tmp_path)[0], [[10, 5, 30, 15, 2, 0]] * 2)


def test_coco_numbers_as_text_give_the_same_boxes(tmp_path):
    categories = [{"id": str(number)} for number in range(1, 13)]
    file = coco(tmp_path, ["0.png"], categories, ("40", "20"), image_id="0", category_id="2", iscrowd="0")
    np.testing.assert_allclose(read(tmp_path, ["0.png"], file)[0], [[1, 2, 4, 6, 1, 0]])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"size": (0, 0)}, "images.0.width"),
        ({"bbox": [1, 2, float("nan"), 4]}, "bbox.2: Input should be a finite number"),
        ({"bbox": [1, 2, -3, 4]}, "bbox.2"),
        ({"bbox": [0.1, 0.2, 0.3, 0.4]}, "shares of the image"),
        ({"iscrowd": "perhaps"}, "iscrowd"),
        ({"category_id": 7}, "category_id 7, which is not listed"),
    ],
)
def test_a_coco_value_that_is_no_box_is_named(tmp_path, fault, cause):
    with pytest.raises(BadSetting, match=cause):
        read(tmp_path, ["0.png"], coco(tmp_path, ["0.png"], **fault))


def test_a_coco_file_in_another_encoding_gets_a_short_message(tmp_path):
    (file := tmp_path / "coco.json").write_bytes(json.dumps(["é"] * 9999, ensure_ascii=False).encode("cp1252"))
    with pytest.raises(BadSetting, match=r"coco.json is not UTF-8, at byte 2. Save it as UTF-8.$"):
        read(tmp_path, ["0.png"], file)


def test_yolo_keypoints_are_never_taken_for_a_polygon(tmp_path):
    for points in ("0.45 0.45 2 0.55 0.55 2", "0.45 0.45 1 0 0 0"):
        (tmp_path / "0.txt").write_text(f"2 0.5 0.5 0.5 0.5 {points}")
        np.testing.assert_allclose(read(tmp_path, ["0.png"], tmp_path)[0], [[10, 5, 30, 15, 2, 0]])
    for line, cause in (
        ("2 0.5 0.5 0.5 0.5 0.45 0.45 0.55 0.55", "keypoints"),
        ("2 nan 0.5 0.5 0.5", "is not a class"),
    ):
        (tmp_path / "0.txt").write_text(line)
        with pytest.raises(BadSetting, match=f"0.txt:1 .*{cause}"):
            read(tmp_path, ["0.png"], tmp_path)
