"""Instruction data from labels alone, after Ferret's GRIT. Each function yields what one record supports."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from deixis.data.pointing import point_at
from deixis.data.records import (
    Chat,
    Pointer,
    Record,
    box_area,
    new_chat,
    new_exchange,
    objects_by_name,
    single_objects,
    size_of,
)
from deixis.data.synthesis.captions import Piece, link_caption
from deixis.data.synthesis.expressions import is_noticeable, unique_expressions
from deixis.data.synthesis.words import NUMBERS, be, capital, counted, indefinite, is_countable, pick, plural
from deixis.model.conversation import CAPTION_PROMPTS

_MAX_LISTED = 6
_ASK_REGION = (
    "What is <region>?",
    "What is in <region>?",
    "Name the object at <region>.",
    "Tell me what <region> shows.",
)
_ASK_PLACE = (
    "Where {be} {thing}?",
    "Find {thing}.",
    "Show me {thing}.",
    "Point out {thing}.",
    "Can you outline {thing}?",
)
_ASK_COUNT = ("How many {} are there?", "Count the {}.", "How many {} can you see?", "What is the number of {} here?")
_ASK_RELATION = ("Where {be} {0} relative to {1}?", "Describe the position of {0} compared with {1}.")


def shuffled(items: list, rng: np.random.Generator) -> list:
    return [items[index] for index in rng.permutation(len(items))]


def region_to_text(record: Record, rng: np.random.Generator) -> Iterator[Chat]:
    for index in shuffled(single_objects(record), rng):
        if is_noticeable(record, index):
            one = record["objects"][index]
            said = pick(rng, one["descriptions"]) if one["descriptions"] else indefinite(one["name"] or "")
            answer = capital(said).rstrip(".") + "."
            yield new_chat([new_exchange(pick(rng, _ASK_REGION), [answer], [_pointer(record, index, rng)])])


def text_to_region(record: Record, rng: np.random.Generator) -> Iterator[Chat]:
    for name, indices in shuffled(list(objects_by_name(record, complete=True).items()), rng):
        if any(is_noticeable(record, index) for index in indices):
            yield where_is(f"the {plural(name) if len(indices) > 1 else name}", be(name, len(indices)), indices, rng)
    descriptions = [
        (text.rstrip("."), index) for index, one in enumerate(record["objects"]) for text in one["descriptions"]
    ]
    for text, index in shuffled(descriptions, rng):
        if sum(other.lower() == text.lower() for other, _ in descriptions) == 1:
            yield new_chat(
                [new_exchange(f"Which part of the image shows this: {text}?", ["Here: ", (text, [index]), "."])]
            )


def expression(record: Record, rng: np.random.Generator) -> Iterator[Chat]:
    """Telling one instance from others of its class."""
    options = {index: one["expressions"] for index, one in enumerate(record["objects"]) if one["expressions"]}
    options = {
        i: texts for i, texts in unique_expressions(record).items() if texts != [f"the {record['objects'][i]['name']}"]
    } | options
    for index, texts in shuffled(list(options.items()), rng):
        yield where_is(pick(rng, texts), "is", [index], rng)


def counting(record: Record, rng: np.random.Generator) -> Iterator[Chat]:
    # Most classes appear once, and a model would learn always to say one.
    for name, indices in sorted(shuffled(countable_names(record), rng), key=lambda entry: len(entry[1]) == 1):
        noun = plural(name) if len(indices) > 1 else name
        answer: list[Piece] = [f"There {be(name, len(indices))} ", (f"{NUMBERS[len(indices)]} {noun}", indices), "."]
        yield new_chat([new_exchange(pick(rng, _ASK_COUNT).format(plural(name)), answer)])


def relation(record: Record, rng: np.random.Generator) -> Iterator[Chat]:
    for (first, subject), (second, other), place in placed_pairs(record, rng):
        verb = be(record["objects"][first]["name"] or "")
        answer: list[Piece] = [(capital(subject), [first]), f" {verb} {place} ", (other, [second]), "."]
        if rng.random() < 0.5:
            yield new_chat([new_exchange(pick(rng, _ASK_RELATION).format(subject, other, be=verb), answer)])
        else:
            pointers = [_pointer(record, index, rng) for index in (first, second)]
            yield new_chat(
                [new_exchange(pick(rng, _ASK_RELATION).format("<region>", "<region>", be="is"), answer, pointers)]
            )


def grounded_caption(record: Record, rng: np.random.Generator) -> Iterator[Chat]:
    for caption in shuffled(record["captions"], rng):
        if len(pieces := link_caption(caption, record)) > 1:
            yield new_chat([new_exchange(pick(rng, CAPTION_PROMPTS), pieces)])


def object_list(record: Record, rng: np.random.Generator) -> Iterator[Chat]:
    named = objects_by_name(record)
    names = sorted(named, key=lambda name: -sum(box_area(record["objects"][i]) for i in named[name]))[:_MAX_LISTED]
    pieces: list[Piece] = []
    for at, name in enumerate(names):
        phrase = plural(name) if name in record["partial"] and len(named[name]) > 1 else counted(name, len(named[name]))
        pieces += ["I see " if at == 0 else " and " if at == len(names) - 1 else ", ", (phrase, named[name])]
    if pieces:
        yield new_chat([new_exchange(pick(rng, CAPTION_PROMPTS), [*pieces, "."])])


def where_is(thing: str, verb: str, indices: list[int], rng: np.random.Generator) -> Chat:
    answer: list[Piece] = pick(
        rng, [[f"Here {verb} ", (thing, indices), "."], ["I have marked ", (thing, indices), "."]]
    )
    return new_chat([new_exchange(ask_place(thing, verb, rng), answer)])


def ask_place(thing: str, verb: str, rng: np.random.Generator) -> str:
    return pick(rng, _ASK_PLACE).format(thing=thing, be=verb)


def countable_names(record: Record) -> list[tuple[str, list[int]]]:
    """Those that are fully labelled, few, and all large enough to be seen."""
    return [
        (name, indices)
        for name, indices in objects_by_name(record, complete=True).items()
        if is_countable(name) and len(indices) < len(NUMBERS) and all(is_noticeable(record, index) for index in indices)
    ]


def placed_pairs(record: Record, rng: np.random.Generator) -> Iterator[tuple[tuple[int, str], tuple[int, str], str]]:
    """Two objects of different classes with their expressions, and where the first lies. Their boxes are apart."""
    known = [(index, pick(rng, texts)) for index, texts in unique_expressions(record).items()]
    for pair in shuffled(list(combinations(known, 2)), rng):
        first, second = shuffled(list(pair), rng)
        one, other = record["objects"][first[0]], record["objects"][second[0]]
        (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = one["box"], other["box"]
        apart = {"to the left of": bx1 - ax2, "to the right of": ax1 - bx2, "higher in the picture than": by1 - ay2}
        place, gap = max((apart | {"lower in the picture than": ay1 - by2}).items(), key=lambda entry: entry[1])
        if gap > 0 and one["name"] != other["name"]:
            yield first, second, place


def _pointer(record: Record, index: int, rng: np.random.Generator) -> Pointer:
    one = record["objects"][index]
    # With no mask, a click might miss the object.
    region = point_at(one, size_of(record), rng, "any" if one["mask"] else "box")
    points = [] if region.kind == "mask" else region.data.round(1).ravel().tolist()
    return Pointer(kind=region.kind, points=points, object=index if region.kind == "mask" else None)
