"""Read a COCO file. Some tools write its numbers as text, which is taken; a value that is no box or size is refused."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, ValidationError, model_validator

from pipeline.errors import BadSetting
from pipeline.files import refuse_lfs_pointer

_ImageId = Annotated[int | str, Field(union_mode="left_to_right")]


class _Entry(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _Image(_Entry):
    id: _ImageId
    file_name: str
    width: PositiveInt
    height: PositiveInt


class _Category(_Entry):
    id: int
    name: object = ""
    supercategory: object = None


class _Annotation(_Entry):
    image_id: _ImageId
    category_id: int
    bbox: tuple[float, float, NonNegativeFloat, NonNegativeFloat]
    iscrowd: bool | None = None


class CocoFile(_Entry):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]

    @model_validator(mode="after")
    def _check(self) -> CocoFile:
        for field in ("id", "file_name"):
            for value, count in Counter(getattr(image, field) for image in self.images).most_common(1):
                if count > 1:
                    raise ValueError(f"{count} images have the {field} {value!r:.80}")
        for field, entries in (("image_id", self.images), ("category_id", self.categories)):
            if unknown := {getattr(entry, field) for entry in self.annotations} - {entry.id for entry in entries}:
                raise ValueError(f"an annotation has the {field} {min(unknown, key=str)!r:.80}, which is not listed")
        if self.annotations and all(max(entry.bbox) <= 1 for entry in self.annotations):
            raise ValueError("its boxes are shares of the image, and COCO's are in pixels")
        return self

    def classes(self) -> dict[int, int]:
        """Number them from 0 in the order of their ids, as a YOLO that was trained on them has them.

        Roboflow puts a category 0 in front, which is only the parent of the others.
        """
        by_id = {entry.id: entry for entry in self.categories}
        is_parent = 0 in by_id and all(entry.supercategory == by_id[0].name for own, entry in by_id.items() if own)
        if is_parent and all(entry.category_id for entry in self.annotations):
            del by_id[0]
        return {own: number for number, own in enumerate(sorted(by_id))}


def read(path: Path) -> CocoFile:
    refuse_lfs_pointer(path)
    try:
        return CocoFile.model_validate(json.loads(path.read_bytes()))
    except UnicodeDecodeError as error:
        raise BadSetting(("labels",), f"{path} is not UTF-8, at byte {error.start:,}. Save it as UTF-8.") from None
    except ValidationError as error:
        first = error.errors()[0]
        found = "" if isinstance(first["input"], dict | list) else f", and is {first['input']!r:.80}"
        cause = f"{'.'.join(map(str, first['loc']))}: " * bool(first["loc"]) + first["msg"].removeprefix(
            "Value error, "
        )
        cause += found
    except (ValueError, RecursionError) as error:
        cause = str(error)
    problem = f"{path} is no COCO file with images, annotations and categories ({cause})."
    raise BadSetting(("labels",), f"{problem} Correct it, or give a folder of YOLO files.")
