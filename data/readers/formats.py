"""Telling a layout of labels from its content."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from deixis.data.readers import llava, refcoco, visual_genome, vqa, yolo
from deixis.data.readers.coco import is_lvis, read_coco
from deixis.data.readers.cvat import read_cvat
from deixis.data.readers.flickr30k import read_flickr30k
from deixis.data.readers.label_studio import read_label_studio
from deixis.data.readers.mask_folder import read_mask_folder
from deixis.data.readers.native import VERSION_KEY, read_native
from deixis.data.readers.reading import Reading, read_xml, split_of
from deixis.data.records import Record
from deixis.model.errors import DeixisError
from deixis.model.files import read_json, read_lines, read_text

Reader = Callable[[Reading, Any], Iterable[Record]]
_LONGEST_LINE = 20_000_000  # longer, and it is a whole COCO file, not worth parsing twice


@dataclass(frozen=True)
class Layout:
    name: str
    reader: Reader
    content: Any = None  # what telling it has already parsed


def folder_layout(folder: Path) -> Layout | None:
    """For the layouts that are a whole folder."""
    inner = {
        child.name.lower() for pattern in ("*/", "*/*/") for child in folder.glob(pattern) if _is_own(child, folder)
    }
    if folder.name.lower() == "sentences":
        return Layout("flickr30k-entities", read_flickr30k)
    if (
        "labels" in inner
        or folder.name.lower() == "labels"
        or any((folder / name).exists() for name in ("obj.names", "data.yaml"))
    ):
        return Layout("yolo", yolo.read_yolo)
    if "masks" in inner:
        return Layout("indexed-masks", read_mask_folder)
    return Layout("yolo", yolo.read_yolo) if (folder / "classes.txt").exists() and yolo.label_files(folder) else None


def _is_own(child: Path, folder: Path) -> bool:
    return child.parent == folder or split_of(child.parent.name) is not None


def file_layout(path: Path) -> Layout:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return Layout("deixis", read_native)
    if suffix in (".p", ".pkl"):
        return Layout("refcoco", refcoco.read_references, refcoco.load_references(path))
    if suffix == ".xml" and (root := read_xml(path)).tag == "annotations":
        return Layout("cvat", read_cvat, root)
    if suffix in (".yaml", ".yml"):
        return Layout("yolo", yolo.read_yolo)
    if suffix == ".txt" and "[/EN#" in read_text(path):
        return Layout("flickr30k-entities", read_flickr30k)
    if suffix in (".json", ".jsonl") and (layout := _lines_layout(path) or _json_layout(read_json(path))):
        return layout
    raise DeixisError(f"{path}: not a layout of labels that Deixis reads; for YOLO or PNG masks, give the folder")


def _lines_layout(path: Path) -> Layout | None:
    """By the first line that is a whole object. POPE's .json files are really JSON lines."""
    lines = (line for line in read_lines(path) if line.strip())
    for line in islice(lines, 20 if path.suffix.lower() == ".jsonl" else 1):
        with suppress(ValueError):
            keys = json.loads(line).keys() if line.lstrip().startswith("{") and len(line) < _LONGEST_LINE else ()
            if VERSION_KEY in keys:
                return Layout("deixis", read_native)
            if "instances" in keys:
                return Layout("llava-captions-and-boxes", vqa.read_captions_and_boxes)
            if "question_id" in keys or "instruction" in keys:
                return Layout("llava-vqa", vqa.read_vqa)
            if "conversations" in keys:
                return Layout(
                    "llava", lambda reading, _: llava.read_llava(reading, [one for _, one in reading.json_lines(path)])
                )
    return None


def _json_layout(content: Any) -> Layout | None:
    if isinstance(content, dict):
        return Layout("lvis" if is_lvis(content) else "coco", read_coco, content) if "annotations" in content else None
    by_key: list[tuple[tuple[str, ...], str, Reader]] = [
        (("gd_ls", "q_gd_ls"), "llava-grounding", llava.read_grounded_chat),
        (("box_x1y1x2y2",), "ferret", llava.read_llava),
        (("conversations",), "llava", llava.read_llava),
        (("sentences",), "refcoco", refcoco.read_references),
        (("sents",), "refcoco", refcoco.read_sentence_rows),
        (("regions",), "visual-genome", visual_genome.read_visual_genome),
        (("coco_id",), "visual-genome", visual_genome.read_image_data),
        (("data",), "label-studio", read_label_studio),
    ]
    keys = (
        {key for entry in content if isinstance(entry, dict) for key in entry} if isinstance(content, list) else set()
    )
    return next((Layout(name, reader, content) for telling, name, reader in by_key if keys & set(telling)), None)
