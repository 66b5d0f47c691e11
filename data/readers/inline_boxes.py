"""Ferret's way of grounding: a box written right after the words that it stands for."""

import re
from typing import Any

from deixis.data.records import Exchange, Pointer, Record, add_object, new_exchange, new_object
from deixis.model.markup import REGION

_BOUNDARIES = "is|are|was|were|of|on|in|at|by|to|with|and|or|near|from|as|has|have|for|but|that|which|into|under|over"
_DETERMINERS = "a|an|the|this|these|those|his|her|its|their|some|another|two|three"
# The phrase runs back to its determiner, for at most four words.
_LAST_PHRASE = re.compile(
    rf"\b(?:(?:{_DETERMINERS}) )?(?:(?!(?:{_BOUNDARIES}|{_DETERMINERS})\b)[\w'-]+ ){{0,3}}[\w'-]+$", re.IGNORECASE
)
_JOINT = re.compile(r"\s*(,|and|, and)?\s*")


def read_inline_boxes(record: Record, question: list[Any], answer: list[Any]) -> Exchange:
    """Each is text and boxes by turns, starting and ending with text. The answer's boxes become `record`'s objects."""
    regions = [Pointer(kind="box", points=box, object=None) for box in question[1::2]]
    pieces: list[Any] = []
    for before, box in zip(answer[::2], answer[1::2], strict=False):
        index = add_object(record, new_object(None, box))
        if pieces and _JOINT.fullmatch(before):
            pieces[-1][1].append(index)
        elif found := _LAST_PHRASE.search(before):
            pieces += [before[: found.start()], (found[0], [index])]
        else:  # a bare box, as in answer to "where is it?"
            pieces += [f"{before} " if before else "", ("here", [index])]
    return new_exchange(f" {REGION}".join(question[::2]).strip(), [*pieces, answer[-1]], regions)
