"""RefCOCO, RefCOCO+ and RefCOCOg: `refs(*).p` or the same as JSON, beside `instances.json`; or one row a sentence."""

import pickle
from copy import deepcopy
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel, FiniteFloat, PositiveInt

from deixis.data.readers.coco import CocoFile, Id, index_coco
from deixis.data.readers.reading import Reading, Text, fit_box
from deixis.data.records import LabelledObject, Record, Split, add_object, clean, new_object
from deixis.model.config import parse
from deixis.model.errors import DeixisError
from deixis.model.files import read_json

INSTANCES = "instances.json"


class _Sentence(BaseModel):
    sent_id: Id | None = None
    sent: Text


class Reference(BaseModel):
    ann_id: Id | list[Id]  # gRefCOCO lists any number, and -1 for none
    image_id: Id
    split: str
    sentences: list[_Sentence]

    def annotations(self) -> list[Id]:
        return [one for one in (self.ann_id if isinstance(self.ann_id, list) else [self.ann_id]) if str(one) != "-1"]

    def annotation(self) -> Id:
        if len(annotations := self.annotations()) != 1:
            raise DeixisError(f"it refers to {len(annotations)} objects, not one; gRefCOCO is for `deixis eval gres`")
        return annotations[0]


class SentenceRow(BaseModel):
    img_id: Text
    sents: Text
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    width: PositiveInt
    height: PositiveInt

    def image(self) -> str:
        return "_".join(self.img_id.split("_")[:3]) + ".jpg"

    def target(self) -> LabelledObject:
        x, y, w, h = self.bbox
        return new_object(None, fit_box([x, y, x + w, y + h], (self.width, self.height)))


class _PlainDataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain lists, dicts and text are read")


def load_references(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return _PlainDataOnly(file, encoding="latin1").load()
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise DeixisError(f"{path}: not a RefCOCO file: {error}") from None


def referred_instances(reading: Reading, content: Any) -> CocoFile:
    """The images that the references in `content` are about, from the instances file beside them."""
    if not isinstance(content, list) or not all(isinstance(entry, dict) for entry in content):
        raise DeixisError(f"{reading.path}: not a list of references")
    instances = reading.beside(INSTANCES)
    return index_coco(instances, read_json(instances.path), {str(entry.get("image_id")) for entry in content})


def read_references(reading: Reading, content: Any) -> list[Record]:
    coco = referred_instances(reading, content)
    # Google's split of RefCOCOg puts objects of one image on both sides.
    records: dict[tuple[str, Split], Record] = {}
    for number, entry in enumerate(content, start=1):
        with reading.entry(f"reference {entry.get('ref_id', number)}"):
            reference = parse(Reference, entry)
            image, index = coco.locate(reference.annotation())
            split: Split = (
                "train" if reference.split == "train" else "validation" if reference.split == "val" else "test"
            )
            if (image, split) not in records:
                records[image, split] = deepcopy(coco.records[image])
                records[image, split]["split"] = split
            records[image, split]["objects"][index]["expressions"] += [clean(one.sent) for one in reference.sentences]
    return list(records.values())


def read_sentence_rows(reading: Reading, content: list[Any]) -> list[Record]:
    records: dict[str, Record] = {}
    for number, entry in enumerate(content, start=1):
        with reading.entry(f"row {number}") as origin:
            row = parse(SentenceRow, entry)
            name = row.image()
            if name not in records:
                records[name] = reading.record(origin, name, (row.width, row.height))
            one = row.target()
            one["expressions"].append(clean(row.sents))
            add_object(records[name], one)
    return list(records.values())
