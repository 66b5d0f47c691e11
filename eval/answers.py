"""One answer, from a row of JSON. A checkpoint's own answers and another model's take the same path."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, FiniteFloat

from deixis.data.masks import check_mask, decode_mask, encode_mask
from deixis.data.readers.inline_boxes import read_inline_boxes
from deixis.data.records import new_record
from deixis.model.compact_mask import CompactMask
from deixis.model.config import parse
from deixis.model.errors import DeixisError
from deixis.model.image import Box, Size
from deixis.model.results import Instance

Row = dict[str, Any]
Expected = Literal["text", "boxes", "masks"]
_Corners = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
_NUMBER = r"\s*\d{1,4}(?:\.\d+)?\s*"
WRITTEN_BOX = re.compile(rf"\s*\[({_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER})\]")


@dataclass(frozen=True)
class Found:
    box: Box  # pixels
    mask: str | None = None  # COCO's polygons or RLE, as JSON
    score: float = 1.0
    phrase: str = ""


@dataclass(frozen=True)
class Answer:
    text: str = ""
    instances: list[Found] = field(default_factory=list)  # that it claims, best first
    candidates: list[Found] = field(default_factory=list)  # under its threshold, best first; only rankings use them
    last_resort: list[Found] = field(default_factory=list)  # its best guess, asked for when it gave neither
    fault: Literal["missing", "unparsable"] | None = None

    @property
    def ranked(self) -> list[Found]:
        return self.instances + self.candidates


class _Found(BaseModel):
    box: _Corners | None = None
    bbox: _Corners | None = None  # COCO's x, y, width, height
    mask: list[Any] | dict[str, Any] | None = Field(default=None, validation_alias=AliasChoices("mask", "segmentation"))
    score: FiniteFloat = 1.0
    phrase: str = ""


class _Row(BaseModel):
    text: str = Field(default="", validation_alias=AliasChoices("text", "caption", "answer"))
    instances: list[_Found] | None = None
    candidates: list[_Found] = []
    last_resort: list[_Found] = []


def read_answer(row: Row | None, expected: Expected, size: Size | None, threshold: float | None = None) -> Answer:
    """`size` is the image's, unless text is expected. With a `threshold`, it decides what is claimed."""
    if row is None:
        return Answer(fault="missing")
    is_one_instance = "instances" not in row and row.keys() & {"box", "bbox", "mask", "segmentation"}
    try:
        given = parse(_Row, row | {"instances": [row]} if is_one_instance and expected != "text" else row)
        text = given.text.strip()
        if expected == "text":
            return Answer(text, fault=None if text else "unparsable")
        assert size
        claimed = _written(text, size) if given.instances is None else [_read(one, size) for one in given.instances]
        others, guess = ([_read(one, size) for one in some] for some in (given.candidates, given.last_resort))
    except DeixisError:
        return Answer(fault="unparsable")
    if (given.instances is None and not claimed) or (expected == "masks" and not all(one.mask for one in claimed)):
        return Answer(text, fault="unparsable")
    if threshold is not None:
        every = claimed + others
        claimed, others = ([one for one in every if (one.score >= threshold) == side] for side in (True, False))
    return Answer(text, _best_first(claimed), _best_first(others), guess)


def write_instances(instances: Sequence[Instance], **more: str) -> list[Row]:
    return [
        {"box": list(one.box), "score": one.score, "mask": json.loads(encode_mask(one.mask)), **more}
        for one in instances
    ]


def written_shares(numbers: str) -> np.ndarray:
    """A box in text, as shares of the image. Whole numbers are thousandths, as Ferret writes them."""
    values = np.array(numbers.split(","), float)
    return values if "." in numbers and values.max() < 2 else values / 1000


def _best_first(found: list[Found]) -> list[Found]:
    return sorted(found, key=lambda one: -one.score)


def _read(one: _Found, size: Size) -> Found:
    mask, box = check_mask(one.mask, size), one.box
    if box is None and one.bbox:
        x, y, width, height = one.bbox
        box = x, y, x + width, y + height
    elif box is None and mask:
        box = CompactMask.of(decode_mask(mask, size)).window
    if box is None or box[0] > box[2] or box[1] > box[3]:
        raise DeixisError("an instance has a box that is not reversed, or a mask")
    return Found(box, mask, one.score, one.phrase)


def _written(text: str, size: Size) -> list[Found]:
    """The boxes of `text`, each with the words before it."""
    pieces: list[Any] = WRITTEN_BOX.split(text)
    pieces[1::2] = [(written_shares(numbers) * (size * 2)).tolist() for numbers in pieces[1::2]]
    record = new_record("", None)
    exchange = read_inline_boxes(record, [""], pieces)
    named = (
        {"box": record["objects"][index]["box"], "phrase": exchange["answer"][link["start"] : link["end"]]}
        for link in exchange["links"]
        for index in link["objects"]
    )
    return [_read(parse(_Found, one), size) for one in named]
