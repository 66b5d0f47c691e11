"""What every reader shares: finding images, checking shapes, and what becomes of a bad record."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any
from xml.etree import ElementTree

import numpy as np
from pydantic import AfterValidator, StringConstraints

from deixis.data.classes import ClassFile
from deixis.data.images import IMAGE_SUFFIXES, ImageFinder, coco_id, read_header
from deixis.data.masks import check_mask, encode_mask
from deixis.data.records import LabelledObject, Record, Split, clean, new_object, new_record
from deixis.model.errors import DeixisError
from deixis.model.files import read_lines
from deixis.model.image import Size
from deixis.model.limits import require_pixels
from deixis.model.region import Region

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), AfterValidator(clean)]
_NOMINAL_SIZE = (1000, 1000)  # for relative coordinates, when labels are checked without their images


class Reading:
    """One pass over a label file or folder.

    Without a `finder`, images are not looked for. With a list of `problems`, bad records are listed there and left
    out; otherwise the first is an error.
    """

    def __init__(self, path: Path, finder: ImageFinder | None, classes: ClassFile | None, problems: list[str] | None):
        self.path, self.finder, self.classes, self.problems = path, finder, classes, problems
        self._names: dict[Path, str] = {}

    def beside(self, name: str) -> "Reading":
        """The same pass, over a file that this one depends on."""
        return Reading(self.path.with_name(name), self.finder, self.classes, self.problems)

    def entry(self, label: object, file: Path | None = None) -> AbstractContextManager[str]:
        """Around the reading of one record. Yields its origin."""
        return self.guard(f"{file or self.path}: {label}")

    @contextmanager
    def guard(self, origin: str) -> Iterator[str]:
        try:
            yield origin
        except DeixisError as error:
            if self.problems is None:
                raise DeixisError(f"{origin}: {error}") from None
            self.problems.append(f"{origin}: {error}")

    def record(
        self, origin: str, name: str | None, size: Sequence[int] | None = None, *, sized: bool = False
    ) -> Record:
        """A record for the image `name`. With `sized`, a size that the labels do not give is read from the image."""
        if size:
            require_pixels(*size)
        record = new_record(origin, name, size)
        if name is None:
            return record
        record["coco_id"] = coco_id(name)
        if self.finder:
            path = self.finder.find(name)
            if self._names.setdefault(path, name) != name and record["coco_id"] is None:
                raise DeixisError(f"{name} and {self._names[path]} both lead to {path}")
            record["image"] = str(path)
        if sized and not size:
            record["size"] = list(read_header(path)[0] if self.finder else _NOMINAL_SIZE)
        return record

    def any_suffix(self, stem: str) -> str:
        """The name of the photograph that is `stem` with some extension."""
        for suffix in IMAGE_SUFFIXES if self.finder else ():
            with suppress(DeixisError):
                if self.finder and "masks" not in self.finder.find(stem + suffix).parts[-3:]:
                    return stem + suffix
        return f"{stem}.jpg"

    def json_lines(self, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each line's label and object. Blank lines are skipped."""
        for number, line in enumerate(read_lines(path), start=1):
            content = None
            with self.entry(f"line {number}", path):
                content = _json_object(line) if line.strip() else None
            if content is not None:
                yield f"line {number}", content

    def class_name(self, index: int, names: dict[int, str]) -> str:
        """For layouts that number their classes. The class file may use the number as its code."""
        if self.classes and str(index) in self.classes:
            return str(index)
        if names and index not in names:
            raise DeixisError(f"class {index} is not among the {len(names)} class names")
        return names.get(index, f"class {index}")


def _json_object(line: str) -> dict[str, Any]:
    try:
        content = json.loads(line)
    except ValueError as error:
        raise DeixisError(f"not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise DeixisError("not a JSON object")
    return content


def read_xml(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise DeixisError(f"{path}: not valid XML: {error}") from None


def split_of(place: Path | str) -> Split | None:
    """The split that the words of a path name, as in `instances_val2017.json` or `valid/labels`."""
    words = set(re.findall("[a-z]+", str(place).lower()))
    if words & {"test", "testa", "testb"}:
        return "test"
    return (
        "validation" if words & {"val", "valid", "validation"} else "train" if words & {"train", "training"} else None
    )


def outside_runs(folder: Path, paths: Iterable[Path]) -> list[Path]:
    """Those of `paths`, all under `folder`, that no training run inside it wrote: its pictures are not data."""
    runs = [marker.parent for marker in folder.rglob("run.json") if marker.parent != folder]
    return [path for path in paths if not any(map(path.is_relative_to, runs))]


def fit_box(corners: Iterable[float], size: Size) -> list[float]:
    """x1, y1, x2, y2 cut to the image. Public sets have boxes with no width or height; those keep one pixel."""
    (x1, y1, x2, y2), (width, height) = (box := [float(value) for value in corners]), size
    if not (x1 <= x2 and y1 <= y2 and x1 <= width and y1 <= height and x2 >= 0 and y2 >= 0):
        raise DeixisError(
            f"the box with corners {[round(v, 1) for v in box]} is reversed, or outside the {width} x {height} image"
        )
    x1, y1 = min(max(x1, 0.0), width - 1.0), min(max(y1, 0.0), height - 1.0)
    return [x1, y1, min(max(x2, x1 + 1), width), min(max(y2, y1 + 1), height)]


def polygon_object(name: str, points: np.ndarray, size: Size, outlines: bool = True) -> LabelledObject:
    """`points` is [n, 2] in pixels. Unless it `outlines` the object, as a rotated box does not, there is no mask."""
    if len(points) < 3:
        raise DeixisError("a polygon has at least three points")
    box = fit_box([*points.min(0), *points.max(0)], size)
    return new_object(name, box, check_mask([points.ravel().tolist()], size) if outlines else None)


def mask_object(name: str | None, mask: np.ndarray) -> LabelledObject:
    return new_object(name, Region.mask(mask).bounds((mask.shape[1], mask.shape[0])), encode_mask(mask))


def rotate(points: np.ndarray, pivot: Sequence[float] | np.ndarray, degrees: float) -> np.ndarray:
    """Clockwise as displayed."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot


def rectangle(x1: float, y1: float, x2: float, y2: float) -> np.ndarray:
    if x2 < x1 or y2 < y1:
        raise DeixisError("the box is reversed")
    return np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])


def ellipse(centre: Sequence[float] | np.ndarray, radii: Sequence[float] | np.ndarray) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    return centre + radii * np.stack([np.cos(angles), np.sin(angles)], 1)


def numbers(texts: Iterable[str | None]) -> np.ndarray:
    listed = list(texts)
    try:
        values = np.array([float(text or "") for text in listed])
    except ValueError:
        raise DeixisError(f"expected numbers, not {listed!r:.80}") from None
    if not np.isfinite(values).all():
        raise DeixisError(f"expected finite numbers, not {listed!r:.80}")
    return values


def mark_absent(records: list[Record]) -> list[Record]:
    """For layouts that label each class wherever it appears. A class with no object at all may be a placeholder."""
    names = sorted({one["name"] for record in records for one in record["objects"] if one["name"]})
    for record in records:
        present = {one["name"] for one in record["objects"]}
        record["absent"] = [name for name in names if name not in present]
    return records
