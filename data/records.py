"""All that the label files say about one image, in a form that Arrow stores."""

from typing import TypedDict

from datasets import Features, List, Value


class LabelledObject(TypedDict):
    name: str
    box: list[float]  # x1, y1, x2, y2 in pixels, inside the image
    mask: str | None  # COCO's polygons or RLE, as JSON
    crowd: bool


class Exchange(TypedDict):
    question: str
    answer: str


class Record(TypedDict):
    origin: str  # the file and entry, for messages
    image: str | None  # an absolute path
    size: list[int] | None  # the width and height that the labels assume
    objects: list[LabelledObject]
    vocabulary: int | None  # which list of names was labelled in full here, so that the others are absent
    captions: list[str]
    chats: list[list[Exchange]]


_TEXT = Value("string")
SCHEMA = Features(
    origin=_TEXT,
    image=_TEXT,
    size=List(Value("int32")),
    objects=List({"name": _TEXT, "box": List(Value("float64")), "mask": _TEXT, "crowd": Value("bool")}),
    vocabulary=Value("int32"),
    captions=List(_TEXT),
    chats=List(List({"question": _TEXT, "answer": _TEXT})),
)


def new_record(origin: str, image: str | None, size: list[int] | None = None) -> Record:
    return Record(origin=origin, image=image, size=size, objects=[], vocabulary=None, captions=[], chats=[])
