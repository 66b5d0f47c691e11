"""COCO instance and caption files. Masks are optional, and one file may hold both kinds of annotation."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, PositiveInt, StringConstraints

from deixis.data.records import LabelledObject, Record, new_record
from deixis.model.config import parse
from deixis.model.errors import DeixisError, blame

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Image(BaseModel):
    id: int | str
    file_name: Text
    width: PositiveInt
    height: PositiveInt


class _Category(BaseModel):
    id: int | str
    name: Text


class _File(BaseModel):
    images: list[_Image]
    categories: list[_Category] = []
    annotations: list[dict[str, Any]]


class _Caption(BaseModel):
    image_id: int | str
    caption: str


class _RunLengths(BaseModel):
    size: tuple[int, int]
    counts: str | list[NonNegativeInt]


class _Instance(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    segmentation: list[list[FiniteFloat]] | _RunLengths | None = None
    iscrowd: bool = False


def read_coco(path: Path, content: Any, find_image: Callable[[str], str]) -> tuple[list[Record], list[str]]:
    """The file's records, and the names that it labels."""
    file = parse(_File, content, path)
    names = {str(category.id): category.name for category in file.categories}
    records: dict[str, Record] = {}
    for image in file.images:
        origin = f"{path}: image {image.id}"
        with blame(origin):
            if str(image.id) in records:
                raise DeixisError("two images have this id")
            records[str(image.id)] = new_record(origin, find_image(image.file_name), [image.width, image.height])

    for index, entry in enumerate(file.annotations):
        where = f"{path}: annotation {entry.get('id', f'number {index + 1}')}"
        note = parse(_Caption, entry, where) if "caption" in entry else parse(_Instance, entry, where)
        with blame(where):
            record = records.get(str(note.image_id))
            if record is None:
                raise DeixisError(f"image_id {note.image_id} is not among the images")
            if isinstance(note, _Instance):
                record["objects"].append(_read_object(note, names, *record["size"] or ()))
            elif note.caption.strip():
                record["captions"].append(" ".join(note.caption.split()))
    # A category with no object anywhere may be a tool's placeholder, so it is not called absent.
    return list(records.values()), sorted({one["name"] for record in records.values() for one in record["objects"]})


def _read_object(note: _Instance, names: dict[str, str], width: int, height: int) -> LabelledObject:
    if str(note.category_id) not in names:
        raise DeixisError(f"category_id {note.category_id} is not among the categories")
    x, y, w, h = note.bbox
    if w < 0 or h < 0 or x > width or y > height or x + w < 0 or y + h < 0:
        raise DeixisError(f"bbox {list(note.bbox)} is not an x, y, width, height in the {width} x {height} image")
    # COCO itself has a few boxes with no width or height; they keep one pixel.
    x1, y1 = min(max(x, 0), width - 1), min(max(y, 0), height - 1)
    box = [x1, y1, min(max(x + w, x1 + 1), width), min(max(y + h, y1 + 1), height)]
    mask = _read_mask(note.segmentation, width, height)
    return LabelledObject(name=names[str(note.category_id)], box=box, mask=mask, crowd=note.iscrowd)


def _read_mask(shape: list[list[float]] | _RunLengths | None, width: int, height: int) -> str | None:
    if isinstance(shape, _RunLengths):
        if shape.size != (height, width):
            raise DeixisError(f"the mask's size is {list(shape.size)}, but the image's is {[height, width]}")
        if isinstance(shape.counts, list) and sum(shape.counts) != width * height:
            raise DeixisError(f"the mask's runs cover {sum(shape.counts)} pixels, not {width * height}")
        return shape.model_dump_json()
    if any(len(polygon) % 2 for polygon in shape or []):
        raise DeixisError("a polygon has an odd number of coordinates")
    polygons = [polygon for polygon in shape or [] if len(polygon) >= 6]
    return json.dumps(polygons) if polygons else None
