"""LLaVA's conversation files, and the two kinds that add boxes to them: LLaVA-Grounding's and Ferret's."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt

from deixis.data.readers.coco import CocoFile, Id, index_coco
from deixis.data.readers.inline_boxes import read_inline_boxes
from deixis.data.readers.reading import Reading, fit_box
from deixis.data.records import Exchange, Pointer, Record, new_chat, new_exchange, size_of
from deixis.model.config import parse
from deixis.model.conversation import GROUNDING_REQUEST
from deixis.model.errors import DeixisError
from deixis.model.files import read_json
from deixis.model.markup import REGION, SEG

_IMAGE_TAG = re.compile(r"\s*<image>\s*")
_ASKERS, _ANSWERERS = ("human", "user"), ("gpt", "assistant")
_GROUNDED = re.compile(r"<g_s>\s*(.*?)\s*<g_e>\s*<seg>", re.DOTALL)
_FERRET_BOX = re.compile(r"\s*<bbox_location(\d+)>(?:\s*<region_fea>)?")
_Corners = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class _Message(BaseModel):
    speaker: str = Field(alias="from")
    value: str | list[str]  # a list holds alternatives


class _Entry(BaseModel):
    id: Any = None
    image: str | None = None
    conversations: list[_Message] = Field(min_length=2)
    gd_ls: list[list[Id] | None] | None = None  # for each <seg>
    q_gd_ls: list[list[Id] | None] | None = None  # for each question, an annotation for each <obj>
    box_x1y1x2y2: list[list[_Corners]] | None = None  # for each message
    image_w: PositiveInt | None = None
    image_h: PositiveInt | None = None


def read_llava(reading: Reading, content: list[Any]) -> list[Record]:
    """Plain conversations, and Ferret's."""
    records: dict[str, Record] = {}
    for label, raw in _entries(content):
        with reading.entry(label) as origin:
            entry = parse(_Entry, raw)
            texts, key = _texts(entry, bool(entry.image)), entry.image or origin
            if any(SEG in text and "<g_s>" in text for text in texts[1::2]):
                raise DeixisError("an answer has grounding markup, but no record has a gd_ls")
            size = (entry.image_w, entry.image_h) if entry.image_w and entry.image_h else None
            record = records.get(key) or reading.record(origin, entry.image, size)
            if entry.box_x1y1x2y2 is None:
                turns = [new_exchange(q, [a]) for q, a in zip(texts[::2], texts[1::2], strict=True)]
            else:
                record["size"] = record["size"] or reading.record(origin, entry.image, size, sized=True)["size"]
                turns = _ferret_turns(record, texts, entry.box_x1y1x2y2)
            record["chats"].append(new_chat(turns))
            records[key] = record
    return list(records.values())


def instances_beside(path: Path) -> Path:
    found = sorted(path.parent.glob("instances*.json"))
    found = [one for one in found if one.stem.endswith("_gvc")] or found
    if len(found) != 1:
        raise DeixisError(f"{path}: its annotation ids need one instances*.json beside it, and there are {len(found)}")
    return found[0]


def read_grounded_chat(reading: Reading, content: list[Any]) -> list[Record]:
    """LLaVA-Grounding's. Each record's id is a COCO image's, and its lists cite annotations of that image."""
    instances = reading.beside(instances_beside(reading.path).name)
    wanted = {_image_id(entry.get("id")) for entry in content if isinstance(entry, dict)}
    coco = index_coco(instances, read_json(instances.path), wanted)
    for label, raw in _entries(content):
        with reading.entry(label):
            entry = parse(_Entry, raw)
            if (image := _image_id(entry.id)) not in coco.records:
                raise DeixisError(f"{instances.path.name} has no usable image with this id")
            coco.records[image]["chats"].append(new_chat(_grounded_turns(entry, coco, image)))
    return list(coco.records.values())


def _entries(content: list[Any]) -> Iterator[tuple[str, Any]]:
    for number, raw in enumerate(content, start=1):
        yield f"record {number}" + (f" (id {raw['id']})" if isinstance(raw, dict) and "id" in raw else ""), raw


def _image_id(value: object) -> str:
    return str(value).lstrip("0") or "0"


def _texts(entry: _Entry, has_image: bool) -> list[str]:
    texts = [
        (one.value if isinstance(one.value, str) else "".join(one.value[:1])).strip() for one in entry.conversations
    ]
    for index, message in enumerate(entry.conversations):
        expected = _ANSWERERS if index % 2 else _ASKERS
        if message.speaker.lower() not in expected:
            raise DeixisError(f"message {index + 1} is from {message.speaker!r}, where {expected[0]!r} should speak")
        if index % 2 and not texts[index]:
            raise DeixisError(f"message {index + 1} is an empty answer")
    if len(texts) % 2:
        raise DeixisError("the last question has no answer")
    if has_image:
        # The image always comes first, so that all conversations about it share a prefix.
        texts[0] = _IMAGE_TAG.sub(" ", texts[0], count=1).strip()
    elif texts[0].startswith("<image>") or texts[0].endswith("<image>"):
        raise DeixisError("the first message has an <image> tag, but the record names no image")
    # The request is added back in training, to the chats that do have groundings.
    texts[::2] = [question.replace(GROUNDING_REQUEST.strip(), "").strip() for question in texts[::2]]
    return texts


def _ferret_turns(record: Record, texts: list[str], boxes: list[list[_Corners]]) -> list[Exchange]:
    if len(boxes) != len(texts):
        raise DeixisError(f"box_x1y1x2y2 has {len(boxes)} lists for {len(texts)} messages")
    messages = []
    for text, some in zip(texts, boxes, strict=True):
        pieces: list[Any] = _FERRET_BOX.split(text)
        if any(int(index) >= len(some) for index in pieces[1::2]):
            raise DeixisError(f"a message cites more than its {len(some)} boxes")
        pieces[1::2] = [fit_box(some[int(index)], size_of(record)) for index in pieces[1::2]]
        messages.append(pieces)
    return [read_inline_boxes(record, *pair) for pair in zip(messages[::2], messages[1::2], strict=True)]


def _grounded_turns(entry: _Entry, coco: CocoFile, image: str) -> list[Exchange]:
    texts = _texts(entry, has_image=True)
    phrases = sum(len(_GROUNDED.findall(answer)) for answer in texts[1::2])
    if phrases != sum(answer.count(SEG) for answer in texts[1::2]):
        raise DeixisError("a <seg> does not follow a <g_s> phrase <g_e>")
    if entry.gd_ls is not None and len(entry.gd_ls) != phrases:
        raise DeixisError(f"gd_ls has {len(entry.gd_ls)} entries for {phrases} <seg> tokens")
    targets, turns = iter(entry.gd_ls or []), []
    asked = iter(entry.q_gd_ls or [])
    for question, answer in zip(texts[::2], texts[1::2], strict=True):
        pointed = [coco.locate(one, image)[1] for one in next(asked, None) or []]
        if len(pointed) != question.count("<obj>"):
            raise DeixisError(
                f"q_gd_ls gives {len(pointed)} objects to a question with {question.count('<obj>')} <obj>"
            )
        pieces: list[Any] = _GROUNDED.split(answer)
        for at in range(1, len(pieces), 2):
            if (ids := next(targets, None)) and pieces[at]:
                pieces[at] = pieces[at], [coco.locate(one, image)[1] for one in ids]
            pieces[at + 1] = re.sub(r"^ +([.,;:!?])", r"\1", pieces[at + 1])
        regions = [Pointer(kind="any", points=[], object=index) for index in pointed]
        turns.append(new_exchange(question.replace("<obj>", REGION), pieces, regions))
    return turns
