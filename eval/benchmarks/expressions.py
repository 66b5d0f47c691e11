"""Referring expressions as cases: one for every sentence, repeats included."""

from pathlib import Path
from typing import Any

from deixis.data.readers import refcoco
from deixis.data.readers.coco import index_coco
from deixis.data.readers.formats import file_layout
from deixis.data.records import LabelledObject, Record, box_area
from deixis.eval.cases import Case
from deixis.eval.layouts import files_named, labelled_images, plain_reading
from deixis.model.config import parse
from deixis.model.errors import DeixisError
from deixis.model.files import read_json

_SAME_BOX = 0.5  # pixels; a row's box is its annotation's, perhaps rounded


def read_expressions(path: Path, images: Path | None, generalized: bool = False) -> list[Case]:
    """Only `generalized` ones may have no target, or many. Google's splits are read when their file is named."""
    pattern = r"grefs\(unc\)\.(p|json)" if generalized else r"refs\((unc|umd)\)\.(p|json)|refcoco.*\.json"
    files = files_named(path, pattern)
    cases, beside = [], dict[Path, dict[int | None, Record]]()
    for file in (one for one in files if one.suffix == ".p" or one.with_suffix(".p") not in files):
        layout = file_layout(file)
        if layout.reader is refcoco.read_references:
            cases += _references(file, layout.content, generalized)
        elif layout.reader is refcoco.read_sentence_rows:
            if file.parent not in beside:
                beside[file.parent] = _instances_near(file)
            cases += _rows(file, layout.content, beside[file.parent])
        else:
            cases += _labelled(file, images)
    return cases if files or generalized else _labelled(path, images)


def _references(file: Path, content: Any, generalized: bool) -> list[Case]:
    reading, cases = plain_reading(file), []
    if isinstance(content, list):
        content = [entry for entry in content if not (isinstance(entry, dict) and entry.get("split") == "train")]
    coco = refcoco.referred_instances(reading, content)
    for number, entry in enumerate(content, start=1):
        with reading.entry(f"reference {entry.get('ref_id', number)}"):
            reference = parse(refcoco.Reference, entry)
            if (record := coco.records.get(image := str(reference.image_id))) is None:
                raise DeixisError(f"image {image} is not in {refcoco.INSTANCES}")
            cited = reference.annotations() if generalized else [reference.annotation()]
            objects = [record["objects"][coco.locate(one, image)[1]] for one in cited]
            split = f"{file.resolve().parent.name}_{reference.split}"
            for place, sentence in enumerate(reference.sentences, start=1):
                name = f"{number}_{place}" if sentence.sent_id is None else str(sentence.sent_id)
                if generalized:  # its protocol drops crowds from a target
                    targets, notes = [one for one in objects if not one["crowd"]], {"no_target": not cited}
                    cases.append(Case(name, record, sentence.sent, split, targets, notes=notes))
                else:
                    cases.append(_single(name, record, sentence.sent, split, objects[0]))
    return cases


def _rows(file: Path, content: list[Any], labelled: dict[int | None, Record]) -> list[Case]:
    reading, cases = plain_reading(file), []
    for number, entry in enumerate(content, start=1):
        with reading.entry(f"row {number}") as origin:
            row = parse(refcoco.SentenceRow, entry)
            record, target = reading.record(origin, row.image(), (row.width, row.height)), row.target()
            if (known := labelled.get(record["coco_id"])) and known["size"] == record["size"]:
                record["objects"] = known["objects"]
            same = (one for one in record["objects"] if _distance(one, target) <= _SAME_BOX)
            target = min(same, key=lambda one: _distance(one, target), default=target)
            cases.append(_single(str(number), record, row.sents, file.stem, target))
    return cases


def _instances_near(file: Path) -> dict[int | None, Record]:
    """By COCO id. Rows have only boxes, so masks and classes come from an instances file beside or above them."""
    for folder in file.resolve().parents[:2]:
        if (path := folder / refcoco.INSTANCES).is_file():
            records = index_coco(plain_reading(path), read_json(path)).records.values()
            return {record["coco_id"]: record for record in records if record["coco_id"] is not None}
    return {}


def _labelled(path: Path, images: Path | None) -> list[Case]:
    return [
        _single(f"{image}_{place}_{number}", record, text, record["split"] or "", one)
        for image, record in labelled_images(path, images, "objects").records.items()
        for place, one in enumerate(record["objects"], start=1)
        for number, text in enumerate(one["expressions"], start=1)
    ]


def _single(name: str, record: Record, text: str, split: str, target: LabelledObject) -> Case:
    alike = [one for one in record["objects"] if one["name"] and one["name"] == target["name"] and not one["crowd"]]
    notes = {"largest": max(alike, key=box_area)["box"]} if alike else {}
    return Case(name, record, text, split, [target | {"crowd": False}], notes=notes)


def _distance(first: LabelledObject, second: LabelledObject) -> float:
    return max(abs(one - other) for one, other in zip(first["box"], second["box"], strict=True))
