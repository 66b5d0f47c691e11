"""Finding label files and their images, and merging them into one record for each image."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from deixis.data.coco import read_coco
from deixis.data.llava import read_llava
from deixis.data.records import Record
from deixis.model.errors import DeixisError
from deixis.model.files import read_json

_VALIDATION, _TEST = {"val", "valid", "validation"}, {"test"}
_LABEL_FOLDERS = {"annotations", "train", *_VALIDATION}


def find_label_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Training and validation files. A file is for training; a folder's files go by the split in their path."""
    if path.is_file():
        return [path], []
    if not path.is_dir():
        raise DeixisError(f"{path}: no such file or folder")
    folders = [path, *(child for child in path.iterdir() if child.is_dir() and child.name.lower() in _LABEL_FOLDERS)]
    train: list[Path] = []
    validation: list[Path] = []
    for file in sorted(file for folder in folders for file in folder.iterdir()):
        words = set(re.findall("[a-z]+", str(file.relative_to(path)).lower()))
        if file.suffix.lower() == ".json" and not file.name.startswith(".") and not words & _TEST:
            (validation if words & _VALIDATION else train).append(file)
    if not train:
        raise DeixisError(f"{path}: no JSON file of training labels here, in annotations/ or in train/")
    return train, validation


def read_records(files: Iterable[Path], images: Path | None, vocabularies: list[list[str]]) -> list[Record]:
    """Each file's list of names is appended to `vocabularies`, which the records index."""
    merged: dict[str, Record] = {}
    for path in files:
        content, find_image = read_json(path), _image_finder(path, images)
        if isinstance(content, list):
            records = read_llava(path, content, find_image)
        elif isinstance(content, dict) and "annotations" in content:
            records, names = read_coco(path, content, find_image)
            for record in records:
                record["vocabulary"] = len(vocabularies) if names else None
            vocabularies.append(names)
        else:
            raise DeixisError(f"{path}: neither COCO (an object with annotations) nor LLaVA conversations (a list)")
        for record in records:
            known = merged.setdefault(record["image"] or record["origin"], record)
            if known is not record:
                _merge(known, record)
    return list(merged.values())


def _merge(known: Record, more: Record) -> None:
    if known["size"] and more["size"] and known["size"] != more["size"]:
        raise DeixisError(f"{more['origin']}: its size is {more['size']}, but {known['size']} in {known['origin']}")
    known["size"] = known["size"] or more["size"]
    if known["vocabulary"] is None:
        known["vocabulary"] = more["vocabulary"]
    # COCO's keypoint files repeat the people of its instance files.
    seen = [(one["name"], one["box"]) for one in known["objects"]]
    known["objects"] += [one for one in more["objects"] if (one["name"], one["box"]) not in seen]
    known["captions"] += more["captions"]
    known["chats"] += more["chats"]


def _image_finder(labels: Path, images: Path | None) -> Callable[[str], str]:
    here = labels.absolute().parent
    split = labels.stem.rpartition("_")[2]  # instances_train2017.json sits beside train2017/
    usual = [here, here / "images", here.parent / split, here.parent / "images" / split, here.parent / "images"]
    roots = [root.resolve() for root in ([images, images / split] if images else usual) if root.is_dir()]

    def find(name: str) -> str:
        for root in roots:
            path = root / name.replace("\\", "/")
            if path.is_file():
                return os.path.normpath(path)
        looked = ", ".join(map(str, roots)) or images
        raise DeixisError(f"{name} is not in {looked}; data.images sets the folder of images")

    return find
