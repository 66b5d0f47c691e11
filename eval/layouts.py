"""Finding a benchmark's label files under the path that a user gives, and its photographs around them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from deixis.data.images import ImageFinder
from deixis.data.readers.coco import index_coco
from deixis.data.readers.formats import file_layout
from deixis.data.readers.reading import Reading
from deixis.data.records import Record
from deixis.data.sources import Labels, Source, find_labels
from deixis.model.errors import DeixisError, blame
from deixis.model.files import read_json, read_lines

_DEPTH = 3  # folders below the one given, for labels; and above them, for photographs


def plain_reading(path: Path) -> Reading:
    """One that looks for no photograph, and stops at the first bad record."""
    return Reading(path, None, None, None)


def files_named(path: Path, pattern: str) -> list[Path]:
    """`path` if it is a file; otherwise the files whose whole name matches, at the first depth that has any."""
    if path.is_file():
        return [path]
    for depth in range(_DEPTH + 1):
        found = (one for one in path.glob("[!.]*/" * depth + "[!.]*") if re.fullmatch(pattern, one.name, re.IGNORECASE))
        if files := sorted(one for one in found if one.is_file()):
            return files
    return []


def json_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's label and object, from JSON lines or a JSON list."""
    if not next((line.lstrip() for line in read_lines(path) if line.strip()), "").startswith("["):
        yield from plain_reading(path).json_lines(path)
        return
    for number, row in enumerate(read_json(path), start=1):
        if not isinstance(row, dict):
            raise DeixisError(f"{path}: row {number}: not a JSON object")
        yield f"row {number}", row


@dataclass
class LabelledImages:
    path: Path
    records: dict[str, Record]  # by the image's id in a COCO file, and else by its place
    # A COCO or LVIS file's own entries, for what records do not keep.
    categories: dict[str, dict[str, Any]] = field(default_factory=dict)  # by name
    annotations: dict[tuple[str, int], dict[str, Any]] = field(default_factory=dict)  # by image, and place in it

    def synonyms(self) -> dict[str, list[str]]:
        """For each class. Only LVIS lists any."""
        names = {one["name"] for record in self.records.values() for one in record["objects"] if one["name"]}
        listed = {name: entry.get("synonyms") or [] for name, entry in self.categories.items()}
        return {
            name: [str(one).replace("_", " ") for one in listed.get(name, [])] for name in sorted({*names, *listed})
        }


def held_out_sets(path: Path, images: Path | None) -> list[LabelledImages]:
    """The validation files under `path`, or else all that are outside a training split."""
    found = find_labels(path)
    held_out = [one for one in found if one.split == "validation"] or [one for one in found if one.split != "train"]
    return [_read(labels, images) for labels in held_out]


def labelled_images(path: Path, images: Path | None, *holding: Literal["objects", "captions"]) -> LabelledImages:
    """The one set of labels under `path` that has the first of `holding` that any has, outside a training split."""
    read = held_out_sets(path, images)
    for key in holding:
        sets = [one for one in read if any(record[key] for record in one.records.values())]
        if len(sets) > 1:
            raise DeixisError(f"{path}: it has several sets; give one of {', '.join(str(one.path) for one in sets)}")
        if sets:
            return sets[0]
    raise DeixisError(f"{path}: it has no {' or '.join(holding)} outside a training split")


def _read(labels: Labels, images: Path | None) -> LabelledImages:
    path = labels.path
    layout = file_layout(path) if path.is_file() else None
    if layout and layout.name in ("coco", "lvis"):
        file, content = index_coco(plain_reading(path), layout.content), layout.content
        categories = {file.names[str(one["id"])]: one for one in content.get("categories", [])}
        places = {place: one for one in content["annotations"] if (place := file.objects.get(str(one.get("id"))))}
        return LabelledImages(path, file.records, categories, places)
    # These layouts give coordinates as shares, which need the photograph's size. A native file may leave it out.
    needs_images = layout is None or layout.name in ("yolo", "llava-captions-and-boxes")
    needs_images = needs_images or bool(layout and layout.name == "deixis" and _lacks_sizes(labels))
    records = (one for one in Source(labels, images, find_images=needs_images).read()[1] if one["split"] != "train")
    return LabelledImages(path, {str(place): one for place, one in enumerate(records, start=1) if one["image"]})


def _lacks_sizes(labels: Labels) -> bool:
    nominal = plain_reading(labels.path).record("", "any", sized=True)["size"]
    # Problems are put aside, since a true box may lie outside the nominal size.
    records = list(Source(labels, find_images=False).read(problems := list[str]())[1])
    return bool(problems) or any(one["size"] == nominal for one in records)


def find_photographs(records: Iterable[Record], data: Path, images: Path | None, required: bool = True) -> None:
    """Make each record's image a path on this machine. Without `images`, they are looked for in and above `data`."""
    here = data.absolute() if data.is_dir() else data.absolute().parent
    around = [place / inner for place in (here, *here.resolve().parents[:_DEPTH]) for inner in ("", "coco")]
    finders = [ImageFinder(data, images)]
    for place in [] if images else around:
        with suppress(PermissionError):  # a folder above the user's own may be closed to them
            finders += [ImageFinder(data, place)] if place.is_dir() else []
    for record in records:
        try:
            with blame(record["origin"]):
                record["image"] = str(_find(record["image"] or "", finders))
        except DeixisError:
            if required:
                raise


def _find(name: str, finders: list[ImageFinder]) -> Path:
    for finder in finders:
        with suppress(DeixisError):
            return finder.find(name)
    return finders[0].find(name)  # for its message
