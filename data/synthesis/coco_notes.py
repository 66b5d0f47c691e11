"""Model-labelled notes on COCO photographs: what each object looks like, things outside the 80 classes, and chat.

They hold no part of COCO. A note finds its photograph by COCO id, and its object by class and rank in size.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from deixis.data.records import Chat, Pointer, Record, box_area, new_chat, new_exchange, new_object, size_of
from deixis.data.synthesis.captions import Piece
from deixis.data.synthesis.words import nouns_for, pick
from deixis.model.conversation import CAPTION_PROMPTS, DESCRIBE_QUESTION
from deixis.model.files import read_lines

NOTES = Path(__file__).with_name("coco_notes.jsonl")
_ABSENT_NOUNS, _ABSENT_PHRASES = 16, 6  # added to each photograph's absent names
_LINK = re.compile(r"\[([^]]+)\]\{([\d,]+)\}")
_WORD = re.compile(r"[a-z]+")


class CocoNotes:
    def __init__(self, path: Path = NOTES) -> None:
        self._notes = {note["coco_id"]: note for note in map(json.loads, read_lines(path))}
        things = [thing for note in self._notes.values() for thing in note["things"]]
        nouns = Counter(thing["name"] for thing in things if "box" in thing)
        # A common noun needs more negatives than a rare one, but is also likelier to be there unlisted.
        self._nouns, self._chances = list(nouns), np.sqrt(list(nouns.values()))
        self._phrases: dict[str, list[str]] = {}
        for thing in things:
            if "rank" in thing:
                self._phrases.setdefault(thing["name"], []).append(thing["description"])

    def describe(self, records: Iterable[Record], seed: int, counts: Counter[str]) -> Iterator[Record]:
        for record in records:
            if note := self._notes.get(record["coco_id"]):
                rng = np.random.default_rng([seed, note["coco_id"]])
                places = [_place(record, thing) for thing in note["things"]]
                if None not in places:  # or these are not the labels that the note was written for
                    chats = list(_apply(record, note, places, rng))
                    record["chats"] += chats
                    record["absent"] += self._absent(record, rng)
                    record["model_labelled"] = True
                    counts.update(chat["kind"] or "" for chat in chats)
            yield record

    def _absent(self, record: Record, rng: np.random.Generator) -> list[str]:
        """Other photographs' nouns that no text about this one has, and descriptions of classes that it lacks."""
        texts = [text for one in record["objects"] for text in (*nouns_for(one["name"] or ""), *one["descriptions"])]
        said = {word.rstrip("s") for text in (*texts, *record["captions"]) for word in _WORD.findall(text.lower())}
        classes = [name for name in record["absent"] if name in self._phrases]
        count = min(_ABSENT_NOUNS, len(self._nouns))
        nouns = rng.choice(self._nouns, count, replace=False, p=self._chances / self._chances.sum()).tolist()
        unsaid = [noun for noun in nouns if _WORD.findall(noun)[-1].rstrip("s") not in said]
        phrases = [pick(rng, self._phrases[pick(rng, classes)]) for _ in range(_ABSENT_PHRASES * bool(classes))]
        return sorted({*unsaid, *phrases} - set(record["absent"]))


def _place(record: Record, thing: dict[str, Any]) -> Any:
    """The index of the object that `thing` is about; -1 for one that it brings itself, and None if there is none."""
    if "box" in thing:
        return -1
    objects = record["objects"]
    alike = [index for index, one in enumerate(objects) if one["name"] == thing["name"] and not one["crowd"]]
    alike.sort(key=lambda index: -box_area(objects[index]))
    return alike[thing["rank"]] if thing["rank"] < len(alike) else None


def _apply(record: Record, note: dict[str, Any], places: list[int], rng: np.random.Generator) -> Iterator[Chat]:
    objects, things = record["objects"], note["things"]
    for number, thing in enumerate(things):
        if "box" in thing:  # in hundredths of the image
            places[number] = len(objects)
            objects.append(new_object(thing["name"], np.multiply(thing["box"], size_of(record) * 2) / 100))
    record["partial"] = sorted({*record["partial"], *(thing["name"] for thing in things if "box" in thing)})
    instances = Counter(one["name"] for one in objects)
    for thing, index in zip(things, places, strict=True):
        one, description = objects[index], thing["description"]
        one["descriptions"].append(description)
        one["expressions"] += [description] if instances[one["name"]] == 1 else []
        one["expressions"] += [thing["expression"]] if "expression" in thing else []
        yield new_chat([new_exchange(DESCRIBE_QUESTION, [description], [_anywhere_on(index)])], "note_description")
    for number, question, answer in note.get("questions", []):
        yield new_chat([new_exchange(question, [answer], [_anywhere_on(places[number])])], "note_question")
    if "caption" in note:
        texts = _LINK.split(note["caption"])
        pieces: list[Piece] = [texts[0]]
        for phrase, numbers, after in zip(texts[1::3], texts[2::3], texts[3::3], strict=True):
            pieces += [(phrase, [places[int(number)] for number in numbers.split(",")]), after]
        yield new_chat([new_exchange(pick(rng, CAPTION_PROMPTS), pieces)], "note_caption")


def _anywhere_on(index: int) -> Pointer:
    return Pointer(kind="any", points=[], object=index)
