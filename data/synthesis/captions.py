"""Linking the noun phrases of a caption to labelled objects. A doubtful phrase stays plain text."""

import re
from collections import Counter
from functools import lru_cache

from deixis.data.records import Record, box_area, objects_by_name
from deixis.data.synthesis.words import NUMBERS, nouns_for

Piece = str | tuple[str, list[int]]

_DETERMINERS = {"a", "an", "the", "his", "her", "its", "their", "this", "that", "some", "several", "many", *NUMBERS[1:]}
_JOINING = set(
    [
        "about",
        "above",
        "across",
        "against",
        "along",
        "among",
        "and",
        "are",
        "around",
        "as",
        "at",
        "atop",
        "be",
        "behind",
        "being",
        "below",
        "beside",
        "between",
        "by",
        "can",
        "down",
        "during",
        "for",
        "from",
        "has",
        "have",
        "in",
        "inside",
        "into",
        "is",
        "near",
        "nearby",
        "next",
        "of",
        "off",
        "on",
        "onto",
        "or",
        "out",
        "outside",
        "over",
        "through",
        "to",
        "together",
        "toward",
        "towards",
        "under",
        "underneath",
        "up",
        "was",
        "were",
        "which",
        "while",
        "who",
        "with",
        "without",
        "full",
        "that",
    ]
)
_PLAIN_VERBS = set(
    [
        "sit",
        "stand",
        "play",
        "ride",
        "walk",
        "look",
        "pose",
        "eat",
        "hold",
        "wait",
        "watch",
        "graze",
        "fly",
        "lie",
        "smile",
    ]
)
_NOUNS_IN_DISGUISE = {
    "tracks",
    "rails",
    "racks",
    "stops",
    "courts",
    "seats",
    "parts",
    "toys",
    "boxes",
    "bed",
    "building",
}
_COLOURS = {"orange"}
_DOMINANCE = 4  # "a man" means the one instance that is this many times larger than any other
_WORD = re.compile(r"[\w'-]+|\S")


@lru_cache(maxsize=64)
def _noun_table(names: frozenset[str]) -> tuple[dict[str, tuple[str, bool]], re.Pattern[str]]:
    # A class's own name outranks another's synonym.
    table = {noun: (name, many) for name in sorted(names) for noun, many in nouns_for(name).items()}
    table |= {name.lower(): (name, False) for name in names}
    nouns = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    return table, re.compile(rf"(?<![\w-])({nouns})(?![\w'-])", re.IGNORECASE)


def find_nouns(text: str, record: Record) -> list[tuple[re.Match[str], str, bool]]:
    """Each place where `text` says a class of the record's data, with that class and whether it is plural."""
    names = frozenset(filter(None, [*record["absent"], *(one["name"] for one in record["objects"])]))
    if not names:
        return []
    table, pattern = _noun_table(names)
    # Absent names are matched too, so that the "dog" of "hot dog" is not taken for one.
    return [(found, *table[found[1].lower()]) for found in pattern.finditer(text) if found[1].lower() in table]


def link_caption(caption: str, record: Record) -> list[Piece]:
    named = objects_by_name(record, complete=True)
    nouns = [entry for entry in find_nouns(caption, record) if _ends_phrase(caption, entry[0], entry[2])]
    mentions = Counter(name for _, name, _ in nouns)
    pieces: list[Piece] = []
    done = 0
    for found, name, is_plural in nouns:
        start = _phrase_start(caption, done, found.start())
        # With "a man and a woman", the labels cannot say which is which.
        if name in named and mentions[name] == 1 and (meant := _meant(record, named[name], caption[start:], is_plural)):
            pieces += [caption[done:start], (caption[start : found.end()], meant)]
            done = found.end()
    return [*pieces, caption[done:]]


def _ends_phrase(caption: str, found: re.Match[str], is_plural: bool) -> bool:
    """False for the "train" of "train station" and the "orange" of "orange and white cat"."""
    word = next(iter(_WORD.findall(caption[found.end() :].lower())), ".")
    if found[1].lower() in _COLOURS:
        return word in (".", "on", "in", "is")
    if not word[0].isalnum() or word in _JOINING:
        return True
    if is_plural:
        return word in _PLAIN_VERBS or word.endswith(("ing", "ed"))
    return word not in _NOUNS_IN_DISGUISE and bool(re.search(r"(ing|ed|[^su]s)$", word))


def _phrase_start(caption: str, earliest: int, noun: int) -> int:
    """Back to the determiner, if at most three modifiers lie between."""
    for word in list(_WORD.finditer(caption, earliest, noun))[:-5:-1]:
        text = word[0].lower()
        if text in _DETERMINERS:
            return word.start()
        if text in _JOINING or not text[0].isalnum() or text.endswith("ing") or re.search(r"[^su']s$", text):
            break
    return noun


def _meant(record: Record, indices: list[int], phrase: str, is_plural: bool) -> list[int]:
    ranked = sorted(indices, key=lambda index: -box_area(record["objects"][index]))
    areas = [*(box_area(record["objects"][index]) for index in ranked), 0]
    first = phrase.split()[0].lower()
    if is_plural and first not in NUMBERS[2:]:
        # "Men" or "players" may be only some of the people.
        return (
            indices
            if len(indices) > 1
            and not re.match(
                r"(\S+ ){0,4}(wo)?men|(\S+ ){0,4}(boys|girls|children|kids|ladies|players)\b", phrase, re.IGNORECASE
            )
            else []
        )
    count = NUMBERS.index(first) if is_plural else 1
    return ranked[:count] if count <= len(ranked) and areas[count - 1] >= _DOMINANCE * areas[count] else []
