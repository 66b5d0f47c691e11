"""Label Studio's full JSON export: rectangles, rotated or not, polygons, ellipses and brush masks."""

from pathlib import PurePosixPath
from typing import Annotated, Any
from urllib.parse import unquote

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from deixis.data.images import IMAGE_SUFFIXES
from deixis.data.readers.reading import Reading, ellipse, mark_absent, mask_object, polygon_object, rectangle, rotate
from deixis.data.records import LabelledObject, Record
from deixis.model.config import parse
from deixis.model.errors import DeixisError
from deixis.model.image import Size

_SHAPES = ("rectangle", "polygon", "ellipse", "brush")


class _Value(BaseModel):
    """Lengths are percentages of the image's sides."""

    model_config = ConfigDict(allow_inf_nan=False)

    x: float = 0
    y: float = 0
    width: float = -1
    height: float = -1
    radius_x: float = Field(default=0, alias="radiusX")
    radius_y: float = Field(default=0, alias="radiusY")
    rotation: float = 0
    points: list[tuple[float, float]] = []
    rle: list[Annotated[int, Field(ge=0, le=255)]] = []


class _Result(BaseModel):
    id: str | None = None
    type: str
    original_width: PositiveInt | None = None
    original_height: PositiveInt | None = None
    value: dict[str, Any] = {}

    @property
    def labels(self) -> list[str]:
        return self.value.get(self.type, []) if self.type.endswith("labels") else []


class _Annotation(BaseModel):
    result: list[_Result]
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(BaseModel):
    data: dict[str, Any]
    annotations: list[_Annotation] = []


def read_label_studio(reading: Reading, content: list[Any]) -> list[Record]:
    records = []
    for number, raw in enumerate(content, start=1):
        with reading.entry(f"task {raw.get('id', number) if isinstance(raw, dict) else number}") as origin:
            task = parse(_Task, raw)
            done = [one for one in task.annotations if not one.was_cancelled]
            # A task that nobody finished says nothing about what its image lacks.
            if done:
                chosen = next((one for one in done if one.ground_truth), done[-1])
                records.append(_read_task(reading, origin, _image_name(task), chosen.result))
    return mark_absent(records)


def _image_name(task: _Task) -> str:
    for value in task.data.values():
        # Local storage is served as /data/local-files/?d=path, and a signed address ends in a query.
        name = unquote(str(value).rpartition("?d=")[2].partition("?")[0])
        if PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES:
            return name
    raise DeixisError("its data names no image file")


def _read_task(reading: Reading, origin: str, name: str, results: list[_Result]) -> Record:
    shapes = [one for one in results if one.type.removesuffix("labels") in _SHAPES]
    for one in results:
        is_drawn = one.value.keys() & {"height", "points", "rle"} or one.type.startswith("bitmask")
        if is_drawn and one.type.removesuffix("labels") not in _SHAPES and all(one.id != shape.id for shape in shapes):
            raise DeixisError(f"result {one.id} is a {one.type!r}; the shapes that are read are {', '.join(_SHAPES)}")
    sizes = {(one.original_width or 0, one.original_height or 0) for one in shapes}
    if len(sizes) > 1 or not all(min(size) for size in sizes):
        raise DeixisError("its results do not give one original_width and original_height")
    size = next(iter(sizes), None)
    record = reading.record(origin, name, size)
    # A bare shape gets its label from a second result with the same id.
    labels = {one.id: one.labels for one in results if one.type == "labels"}
    for shape in shapes:
        names = shape.labels or labels.get(shape.id)
        if not (names and isinstance(names, list)) or size is None:
            raise DeixisError(f"result {shape.id} has no label")
        value = parse(_Value, shape.value, f"result {shape.id}")
        record["objects"] += [_read_shape(str(one), shape.type.removesuffix("labels"), value, size) for one in names]
    return record


def _read_shape(name: str, kind: str, value: _Value, size: Size) -> LabelledObject:
    scale = np.array(size) / 100
    if kind == "brush":
        return mask_object(name, _read_brush(bytes(value.rle), size))
    if kind == "polygon":
        return polygon_object(name, np.reshape(value.points, (-1, 2)) * scale, size)
    # x, y is an ellipse's centre and a rectangle's top left corner. Each turns about it, in pixels.
    pivot = scale * (value.x, value.y)
    if kind == "ellipse":
        points = ellipse(pivot, scale * (value.radius_x, value.radius_y))
    else:
        points = rectangle(value.x, value.y, value.x + value.width, value.y + value.height) * scale
    return polygon_object(name, rotate(points, pivot, value.rotation), size, outlines=kind == "ellipse")


def _read_brush(packed: bytes, size: Size) -> np.ndarray:
    """A bit stream of runs over RGBA bytes, whose alpha is the mask."""
    bits, at = f"{int.from_bytes(packed):0{8 * len(packed)}b}", 0

    def take(count: int) -> int:
        nonlocal at
        at += count
        if at > len(bits):
            raise DeixisError("a brush mask is cut short")
        return int(bits[at - count : at], 2)

    total, value_bits = take(32), take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    if total != 4 * size[0] * size[1]:
        raise DeixisError(f"a brush mask has {total // 4} pixels, but its image has {size[0] * size[1]}")
    painted, filled = np.zeros(total, bool), 0
    while filled < total:
        repeats = take(1)
        run = painted[filled : (filled := filled + 1 + take(length_bits[take(2)]))]
        run[:] = take(value_bits) > 127 if repeats else [take(value_bits) > 127 for _ in run]
    return painted[3::4].reshape(size[::-1])
