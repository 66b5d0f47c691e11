"""Conversations as structure. Plain strings in them are only ever text, never markup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from deixis.model.config import Style
from deixis.model.errors import DeixisError
from deixis.model.image import Box, Size
from deixis.model.markup import BINS, NO_BOXES, PHRASE_END, PHRASE_START, REGION, SEG, write_coordinates
from deixis.model.region import Region

CAPTION_PROMPTS = ("Describe the image briefly.", "Write a short caption.", "What does this picture show?")
DESCRIBE_QUESTION = f"What is in {REGION}?"
GROUNDING_REQUEST = " (with grounding)"


@dataclass(frozen=True, eq=False)
class Target:
    """One object that a phrase stands for."""

    box: Box  # pixels
    mask: np.ndarray | None = None  # bool [height, width]


@dataclass(frozen=True)
class Mention:
    """A grounded phrase of an answer. No targets means that the thing is absent, and None that the model must say."""

    phrase: str
    targets: Sequence[Target] | None = None


@dataclass(frozen=True)
class Turn:
    question: Sequence[str | Region]
    answer: Sequence[str | Mention] = ()
    is_caption: bool = False  # the answer is just what the question's one region shows


Conversation = Sequence[Turn]


def locate_turn(phrase: str, targets: Sequence[Target] | None = None) -> Turn:
    """The turn behind `ground`, in training and at inference alike."""
    return Turn([f"Locate: {phrase}"], [Mention(phrase, targets)])


def describe_turn(region: Region, answer: str = "") -> Turn:
    """The turn behind `describe`, in training and at inference alike."""
    (question,) = fill_placeholders([DESCRIBE_QUESTION], [region])
    return Turn(question, [answer] if answer else [], is_caption=bool(answer))


def is_plain(conversation: Conversation) -> bool:
    """Whether it has no region and no grounded phrase."""
    return all(isinstance(part, str) for turn in conversation for part in (*turn.question, *turn.answer))


def fill_placeholders(texts: Sequence[str], regions: Sequence[Region]) -> list[list[str | Region]]:
    """Put `regions` in the place of each `<region>` of `texts`. Without regions, that word is plain text."""
    if not all(isinstance(text, str) for text in texts):
        raise DeixisError("a question is a string")
    if not regions:
        return [[text] for text in texts]
    wanted = sum(text.count(REGION) for text in texts)
    if wanted != len(regions):
        raise DeixisError(f"the question has {wanted} {REGION} placeholders, but {len(regions)} regions were given")
    remaining = iter(regions)
    filled = []
    for text in texts:
        first, *rest = text.split(REGION)
        parts: list[str | Region] = [first]
        for piece in rest:
            parts += [next(remaining), piece]
        filled.append(parts)
    return filled


def write_parts(
    text: str,
    parts: Sequence[str | Region | Mention],
    size: Size | None,
    style: Style,
    escape: Callable[[str], str] = str,
    bins: int = BINS,
    places_regions: bool = True,
) -> str:
    """`text`, then `parts` with their markup. `escape` is applied to all that a user or a label file wrote."""
    # Neighbouring strings are escaped together, since a control token could straddle them.
    plain = ""
    for part in parts:
        if isinstance(part, str):
            plain += part
            continue
        if size is None:
            raise DeixisError("regions and grounded phrases need an image")
        if isinstance(part, Region):
            bounds = part.bounds(size)
            coordinates = write_coordinates(bounds[:2] if part.kind == "point" else bounds, size, bins)
            text += f"{escape(plain + part.name)} {coordinates * places_regions}{REGION}"
        else:
            # The space moves inside the marker, so the phrase has the tokens that it has in plain text.
            text += escape(plain)
            before = text.rstrip(" ")
            text = f"{before}{PHRASE_START}{text[len(before) :]}{escape(part.phrase)}{PHRASE_END}"
            text += SEG if style == "seg" else _write_boxes(part, size, bins)
        plain = ""
    return text + escape(plain)


def _write_boxes(mention: Mention, size: Size, bins: int) -> str:
    if mention.targets is None:
        return ""
    boxes = sorted(target.box for target in mention.targets)
    return f" {' '.join(write_coordinates(box, size, bins) for box in boxes) or NO_BOXES}"
