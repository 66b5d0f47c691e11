"""LLaVA conversation files, with or without images."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from deixis.data.records import Exchange, Record, new_record
from deixis.model.config import parse
from deixis.model.errors import DeixisError, blame

_IMAGE_TAG = re.compile(r"\s*<image>\s*")
_ASKERS, _ANSWERERS = ("human", "user"), ("gpt", "assistant")


class _Message(BaseModel):
    speaker: str = Field(alias="from")
    value: str


class _Entry(BaseModel):
    image: str | None = None
    conversations: list[_Message] = Field(min_length=2)


def read_llava(path: Path, content: list[Any], find_image: Callable[[str], str]) -> list[Record]:
    records = []
    for index, raw in enumerate(content):
        origin = f"{path}: record {index + 1}" + (f" (id {raw['id']})" if isinstance(raw, dict) and "id" in raw else "")
        entry = parse(_Entry, raw, origin)
        with blame(origin):
            # Read as plain chat, these would teach the model their placeholders.
            if raw.keys() & {"gd_ls", "q_gd_ls", "box_x1y1x2y2"}:
                raise DeixisError("grounded LLaVA and Ferret conversations are not supported, only plain ones")
            record = new_record(origin, find_image(entry.image) if entry.image else None)
            record["chats"].append(_read_chat(entry))
        records.append(record)
    return records


def _read_chat(entry: _Entry) -> list[Exchange]:
    messages = entry.conversations
    for index, message in enumerate(messages):
        expected = _ANSWERERS if index % 2 else _ASKERS
        if message.speaker.lower() not in expected:
            raise DeixisError(f"message {index + 1} is from {message.speaker!r}, where {expected[0]!r} should speak")
        if index % 2 and not message.value.strip():
            raise DeixisError(f"message {index + 1} is an empty answer")
    if len(messages) % 2:
        raise DeixisError("the last question has no answer")
    texts = [message.value.strip() for message in messages]
    if entry.image:
        # The image always comes first, so that all conversations about it share a prefix.
        texts[0] = _IMAGE_TAG.sub(" ", texts[0], count=1).strip()
    elif texts[0].startswith("<image>") or texts[0].endswith("<image>"):
        raise DeixisError("the first message has an <image> tag, but the record names no image")
    return [Exchange(question=q, answer=a) for q, a in zip(texts[::2], texts[1::2], strict=True)]
