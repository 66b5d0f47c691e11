"""From a path that a user gives to records: finding the labels, reading them, and merging them by image."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from deixis.data import classes as class_files
from deixis.data.classes import ClassFile
from deixis.data.images import IMAGE_SUFFIXES, ImageFinder, read_header
from deixis.data.readers import refcoco, visual_genome, vqa
from deixis.data.readers.formats import file_layout, folder_layout
from deixis.data.readers.mask_folder import mask_files
from deixis.data.readers.reading import Reading, outside_runs, split_of
from deixis.data.records import LabelledObject, Record, Split, add_object, box_area, shared_area
from deixis.data.transforms import reorient
from deixis.model.errors import DeixisError

_LABEL_SUFFIXES = (".json", ".jsonl", ".parquet", ".xml", ".p")
_FOLDER_SUFFIXES = (".txt", ".names", ".yaml", ".yml")
_SAME_THING_IOU = 0.5
_NOT_LABELS = {*class_files.USUAL_NAMES, visual_genome.IMAGES, "context.jsonl", "notes.json"}


@dataclass(frozen=True)
class Labels:
    """A label file, or a folder that is one layout."""

    path: Path
    split: Split | None = None  # from its place in the folder that the user gave

    def class_file(self) -> Path | None:
        folder = self.path if self.path.is_dir() else self.path.parent
        return next((folder / name for name in class_files.USUAL_NAMES if (folder / name).is_file()), None)

    def files(self) -> list[Path]:
        """All that its records depend on, but for the photographs."""
        if self.path.is_dir() or self.path.suffix in (".yaml", ".yml"):
            folder = self.path if self.path.is_dir() else self.path.parent
            texts = [path for path in folder.rglob("[!.]*") if path.suffix.lower() in _FOLDER_SUFFIXES]
            texts += [folder / name for name in class_files.USUAL_NAMES]
            inside = [*outside_runs(folder, texts), *mask_files(folder), *folder.with_name("Annotations").glob("*.xml")]
            return sorted(set(filter(Path.is_file, inside)))
        beside = [
            self.path.with_name(name) for name in (visual_genome.IMAGES, refcoco.INSTANCES, *class_files.USUAL_NAMES)
        ]
        companions = [*beside, *self.path.parent.glob("instances*_gvc.json"), vqa.partner(self.path)]
        return [self.path, *(path for path in companions if path and path.is_file())]


def find_labels(path: Path, everywhere: bool = False) -> list[Labels]:
    """In a folder, other subfolders than those of annotations and splits count only if it has no labels of its own."""
    path = path.expanduser()
    if not path.exists():
        raise DeixisError(f"{path}: no such file or folder")
    if path.is_file():
        return [Labels(path)]
    found = [Labels(one, split_of(one.relative_to(path))) for one in _search(path, everywhere)]
    if not found:
        raise DeixisError(f"{path}: no label files found; for photographs with no labels, see `deixis data label`")
    return found


def has_labels(path: Path) -> bool:
    return bool(_search(path, False)) if path.is_dir() else path.suffix.lower() not in IMAGE_SUFFIXES


def _search(folder: Path, everywhere: bool) -> list[Path]:
    if folder_layout(folder):
        return [folder]
    children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    subfolders = [child for child in children if child.is_dir()]
    if sentences := [child for child in subfolders if child.name.lower() == "sentences"]:
        return sentences
    files = [
        child for child in children if child.suffix.lower() in _LABEL_SUFFIXES and child.name.lower() not in _NOT_LABELS
    ]
    if references := [file for file in files if file.suffix == ".p"]:
        # RefCOCO comes with several splits of the same sentences; these two are the ones that papers use.
        files = [file for file in references if file.stem in ("refs(unc)", "refs(umd)")] or references
    files = [file for file in files if not ("answer" in file.stem.lower() and vqa.partner(file))]
    usual = [child for child in subfolders if child.name.lower() == "annotations" or split_of(child.name)]
    found = files + [one for child in usual for one in _search(child, everywhere)]
    if everywhere or not found:
        found += [one for child in subfolders if child not in usual for one in _search(child, everywhere)]
    return found


@dataclass(frozen=True)
class Source:
    """Labels to be read. Without `find_images`, photographs are neither looked for nor opened."""

    labels: Labels
    images: Path | None = None
    classes: Path | None = None
    find_images: bool = True

    def read(self, problems: list[str] | None = None) -> tuple[str, Iterator[Record]]:
        """The layout's name and its records. With a list of `problems`, bad records go there instead of stopping it."""
        path = self.labels.path
        layout = (folder_layout(path) if path.is_dir() else None) or file_layout(path)
        class_file = self.classes or (None if layout.name == "deixis" else self.labels.class_file())
        finder = ImageFinder(path, self.images) if self.find_images else None
        reading = Reading(path, finder, ClassFile(class_file) if class_file else None, problems)
        return layout.name, self._finish(reading, layout.reader(reading, layout.content))

    def _finish(self, reading: Reading, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            record["split"] = record["split"] or self.labels.split
            if reading.classes:
                reading.classes.apply(record)
            upright = None
            with reading.guard(record["origin"]):
                upright = _upright(record) if self.find_images else record
            if upright:
                yield upright


def _upright(record: Record) -> Record:
    """Some tools label a photograph as stored and not as displayed. The size that they give tells which."""
    if record["image"] is None:
        return record
    size, orientation = read_header(record["image"])
    if record["size"] in (None, list(size)):
        return record
    if record["size"] == list(size[::-1]) and orientation in (5, 6, 7, 8):
        return reorient(record, orientation)
    raise DeixisError(f"the labels are for a size of {record['size']}, but {record['image']} is {list(size)}")


def read_records(
    paths: Path | list[Path], images: Path | None = None, classes: Path | None = None, find_images: bool = True
) -> list[Record]:
    """One record for each image that the files or folders label."""
    sources = (
        Source(labels, images, classes, find_images)
        for path in ([paths] if isinstance(paths, Path) else paths)
        for labels in find_labels(path)
    )
    return merge_records(record for source in sources for record in source.read()[1])


def merge_records(records: Iterable[Record]) -> list[Record]:
    """Records of one image and one split become one."""
    merged: dict[tuple[str, str], Record] = {}
    for record in records:
        key = os.path.normpath(record["image"]) if record["image"] else record["origin"], record["split"] or "train"
        if (known := merged.setdefault(key, record)) is not record:
            _merge(known, record)
    return list(merged.values())


def _merge(known: Record, more: Record) -> None:
    if known["size"] and more["size"] and known["size"] != more["size"]:
        raise DeixisError(f"{more['origin']}: its size is {more['size']}, but {known['size']} in {known['origin']}")
    known["size"], known["coco_id"] = known["size"] or more["size"], known["coco_id"] or more["coco_id"]
    known["model_labelled"] |= more["model_labelled"]
    earlier = list(known["objects"])
    labelled, moved = {one["name"] for one in earlier}, [add_object(known, one) for one in more["objects"]]
    # Where two sets outline one thing, as COCO and LVIS do, it must not count twice under its name.
    for one in known["objects"][len(earlier) :]:
        if any(other["name"] == one["name"] and _overlap(one, other) > _SAME_THING_IOU for other in earlier):
            one["name"] = None
    for turn in (turn for chat in more["chats"] for turn in chat["turns"]):
        for link in turn["links"]:
            link["objects"] = [moved[index] for index in link["objects"]]
        for pointer in turn["regions"]:
            pointer["object"] = None if pointer["object"] is None else moved[pointer["object"]]
    present = {one["name"] for one in known["objects"]}
    known["partial"] = sorted({*known["partial"], *(set(more["partial"]) - labelled)})
    known["absent"] = sorted({*known["absent"], *more["absent"]} - present - set(known["partial"]))
    known["captions"] += [caption for caption in more["captions"] if caption not in known["captions"]]
    known["chats"] += more["chats"]
    known["questions"] += more["questions"]


def _overlap(first: LabelledObject, second: LabelledObject) -> float:
    shared = shared_area(first["box"], second["box"])
    return shared / (box_area(first) + box_area(second) - shared)
