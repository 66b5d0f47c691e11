"""Mirroring a record so that its words stay true, or declining to."""

import re

from deixis.data.records import TEMPLATED_KINDS, Record
from deixis.data.transforms import MIRROR, reorient

_SIDE = re.compile(r"\b(left|right)(?=(?:most|hand|ward|wards|side)?\b)", re.IGNORECASE)
# A side in another sense or spelling, a clock position, or writing, which a mirror would make wrong or unreadable.
_DOUBTFUL = re.compile(
    r"\bright (?:next|behind|in|there|here|above|below|under|by|beside|at|on|before|after|now|angle|side up)\b"
    r"|\b(?:left|right)[- ](?:hand|arm|leg|foot|knee|eye|ear|shoulder|over|behind|turn)s?\b(?! side| corner)"
    r"|\b(?:lft|rt|rgt|l|r|east|west|clockwise|o'?clock|says?|reads?|text|written|letters?|words?|number)\b|\d|\"",
    re.IGNORECASE,
)


def mirror(record: Record) -> Record | None:
    """The record for its image flipped left to right, or None if some text of it might then be false."""
    names = [*record["absent"], *(one["name"] or "" for one in record["objects"])]
    prose = [*record["captions"], *(text for one in record["objects"] for text in one["descriptions"])]
    expressions = [text for one in record["objects"] for text in one["expressions"]]
    # Only our templates are known to use "left" and "right" for sides of the picture alone.
    if (
        any(chat["kind"] not in TEMPLATED_KINDS for chat in record["chats"])
        or any(_SIDE.search(text) for text in (*names, *prose))
        or any(_DOUBTFUL.search(text) for text in (*prose, *expressions))
    ):
        return None
    if not record["size"]:
        return record
    record = reorient(record, MIRROR)
    for one in record["objects"]:
        one["expressions"] = [_swap_sides(text) for text in one["expressions"]]
    for turn in (turn for chat in record["chats"] for turn in chat["turns"]):
        for link in turn["links"]:
            link["start"], link["end"] = (len(_swap_sides(turn["answer"][:at])) for at in (link["start"], link["end"]))
        turn["question"], turn["answer"] = _swap_sides(turn["question"]), _swap_sides(turn["answer"])
    return record


def _swap_sides(text: str) -> str:
    def opposite(found: re.Match[str]) -> str:
        word = "right" if found[0].lower() == "left" else "left"
        return word.capitalize() if found[0][0].isupper() else word

    return _SIDE.sub(opposite, text)
