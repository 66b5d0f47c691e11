"""All that is known about one image. A record is also one row of the native format.

Coordinates are pixels of the displayed image, and objects are referred to by their place in the record's list.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal

from datasets import Features, List, Value
from typing_extensions import TypedDict  # pydantic cannot check typing's own before Python 3.12

Split = Literal["train", "validation", "test"]
# The kinds of chat that Deixis's own templates write.
TEMPLATED_KINDS = (
    "region_to_text",
    "text_to_region",
    "expression",
    "relation",
    "counting",
    "grounded_caption",
    "absent",
    "near_miss",
    "false_premise",
)
RegionKind = Literal["point", "box", "scribble", "mask", "any"]


class LabelledObject(TypedDict):
    name: str | None  # its class
    box: list[float]  # x1, y1, x2, y2, inside the image
    mask: str | None  # COCO's polygons or RLE, as JSON
    crowd: bool
    descriptions: list[str]  # true of it
    expressions: list[str]  # true of it and of nothing else in the image


class Pointer(TypedDict):
    """What fills one <region> of a question."""

    kind: RegionKind  # "any" is drawn afresh from the object on each visit
    points: list[float]  # x, y, x, y...; empty when `object` gives the shape
    object: int | None


class Link(TypedDict):
    """answer[start:end] stands for `objects`."""

    start: int
    end: int
    objects: list[int]


class Exchange(TypedDict):
    question: str
    regions: list[Pointer]
    answer: str
    links: list[Link]


class Chat(TypedDict):
    kind: str | None  # what made it; None if it came with the data
    grounded: bool  # whether its questions ask for grounding
    turns: list[Exchange]


class Record(TypedDict):
    origin: str  # the file and entry that it came from
    image: str | None
    size: list[int] | None  # the width and height that the labels assume
    split: Split | None
    coco_id: int | None
    model_labelled: bool
    objects: list[LabelledObject]
    absent: list[str]  # names known to have no instance here
    partial: list[str]  # names that may have more instances than are listed
    captions: list[str]
    chats: list[Chat]
    questions: list[str]  # that have no answer


_TEXT, _INTEGER, _FLAG, _NUMBERS = Value("string"), Value("int64"), Value("bool"), List(Value("float64"))
_EXCHANGE = {
    "question": _TEXT,
    "regions": List({"kind": _TEXT, "points": _NUMBERS, "object": _INTEGER}),
    "answer": _TEXT,
    "links": List({"start": _INTEGER, "end": _INTEGER, "objects": List(_INTEGER)}),
}
SCHEMA = Features(
    origin=_TEXT,
    image=_TEXT,
    size=List(_INTEGER),
    split=_TEXT,
    coco_id=_INTEGER,
    model_labelled=_FLAG,
    objects=List(
        {
            "name": _TEXT,
            "box": _NUMBERS,
            "mask": _TEXT,
            "crowd": _FLAG,
            "descriptions": List(_TEXT),
            "expressions": List(_TEXT),
        }
    ),
    absent=List(_TEXT),
    partial=List(_TEXT),
    captions=List(_TEXT),
    chats=List({"kind": _TEXT, "grounded": _FLAG, "turns": List(_EXCHANGE)}),
    questions=List(_TEXT),
)


def clean(text: str) -> str:
    """A name or a line, the same however its spaces and accents were typed."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def new_record(origin: str, image: str | None, size: Sequence[int] | None = None) -> Record:
    return Record(
        origin=origin,
        image=image,
        size=list(size) if size else None,
        split=None,
        coco_id=None,
        model_labelled=False,
        objects=[],
        absent=[],
        partial=[],
        captions=[],
        chats=[],
        questions=[],
    )


def new_object(name: str | None, box: Iterable[float], mask: str | None = None, crowd: bool = False) -> LabelledObject:
    name = name and clean(name)
    return LabelledObject(name=name, box=list(map(float, box)), mask=mask, crowd=crowd, descriptions=[], expressions=[])


def new_exchange(
    question: str, answer: Iterable[str | tuple[str, Sequence[int]]], regions: Sequence[Pointer] = ()
) -> Exchange:
    """Each piece of `answer` is plain text, or a phrase with the objects that it stands for."""
    text, links = "", []
    for piece in answer:
        if not isinstance(piece, str):
            links.append(Link(start=len(text), end=len(text) + len(piece[0]), objects=list(piece[1])))
        text += piece if isinstance(piece, str) else piece[0]
    return Exchange(question=question, regions=list(regions), answer=text, links=links)


def new_chat(turns: Sequence[Exchange], kind: str | None = None, grounded: bool = False) -> Chat:
    return Chat(kind=kind, grounded=grounded or any(turn["links"] for turn in turns), turns=list(turns))


def add_object(record: Record, one: LabelledObject) -> int:
    """The object's index. If the record has one of that name and box already, the two become one."""
    for index, known in enumerate(record["objects"]):
        if (known["name"], known["box"]) == (one["name"], one["box"]):
            known["mask"] = known["mask"] or one["mask"]
            known["descriptions"] += [text for text in one["descriptions"] if text not in known["descriptions"]]
            known["expressions"] += [text for text in one["expressions"] if text not in known["expressions"]]
            return index
    record["objects"].append(one)
    return len(record["objects"]) - 1


def size_of(record: Record) -> tuple[int, int]:
    """For a record that has coordinates."""
    assert record["size"]
    width, height = record["size"]
    return width, height


def single_objects(record: Record) -> list[int]:
    """Those that are not crowds, and have a name or a description."""
    return [i for i, one in enumerate(record["objects"]) if not one["crowd"] and (one["name"] or one["descriptions"])]


def objects_by_name(record: Record, *, complete: bool = False) -> dict[str, list[int]]:
    """A crowd hides instances, so it rules its name out. With `complete`, so does a partly labelled name."""
    skipped = {one["name"] for one in record["objects"] if one["crowd"]} | set(record["partial"] if complete else ())
    named: dict[str, list[int]] = {}
    for index, one in enumerate(record["objects"]):
        if one["name"] and one["name"] not in skipped:
            named.setdefault(one["name"], []).append(index)
    return named


def box_area(one: LabelledObject) -> float:
    x1, y1, x2, y2 = one["box"]
    return (x2 - x1) * (y2 - y1)


def shared_area(first: Sequence[float], second: Sequence[float]) -> float:
    width, height = (min(first[axis + 2], second[axis + 2]) - max(first[axis], second[axis]) for axis in (0, 1))
    return max(0, width) * max(0, height)
