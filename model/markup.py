"""The grounding tokens, and coordinates and marks written as text."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from deixis.model.image import Box, Size

PHRASE_START, PHRASE_END, SEG = LEARNED_TOKENS = ("<g_s>", "<g_e>", "<seg>")
REGION = "<region>"
NO_BOXES = "[]"
BREAK = "\u200b"  # put inside a control token that a user typed, so that the tokenizer sees plain text
BINS = 1000

_BOX = re.compile(r"\s*\[\s*(\d{1,4})\s*,\s*(\d{1,4})\s*,\s*(\d{1,4})\s*,\s*(\d{1,4})\s*\]")
_BOX_RUN = re.compile(rf"(?:{_BOX.pattern})+|\s*{re.escape(NO_BOXES)}")
_MARK = re.compile(r"\bmark (\d{1,4})\b", re.IGNORECASE)


def escaper(tokenizer: Any) -> Callable[[str], str]:
    """A function that keeps `tokenizer` from finding its control tokens in a text."""
    controls = "|".join(re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special)
    starts = re.compile(f"(?={controls})(.)")
    # Bytes of a command line that are not UTF-8 arrive as surrogates, which a tokenizer refuses.
    return lambda text: starts.sub(rf"\1{BREAK}", text.encode(errors="replace").decode())


def write_coordinates(pixels: Sequence[float], size: Size, bins: int = BINS) -> str:
    """x, y or x1, y1, x2, y2 with each side of the image as `bins`. Thousandths are Ferret's way."""
    numbers = (min(max(int(bins * value / size[index % 2]), 0), bins - 1) for index, value in enumerate(pixels))
    return f"[{', '.join(map(str, numbers))}]"


def read_boxes(text: str, size: Size, bins: int = BINS) -> tuple[list[Box], str]:
    """The boxes that `text` starts with, in pixels, and the text after them. Boxes without area are left out."""
    run = _BOX_RUN.match(text)
    if not run:
        return [], text
    boxes = []
    for numbers in _BOX.findall(run.group()):
        x1, y1, x2, y2 = ((min(int(value), bins - 1) + 0.5) / bins * size[i % 2] for i, value in enumerate(numbers))
        if x1 < x2 and y1 < y2:
            boxes.append((x1, y1, x2, y2))
    return boxes, text[run.end() :]


def write_mark(index: int) -> str:
    return f"mark {index + 1}"


def read_marks(text: str, count: int) -> list[tuple[int, tuple[int, int]]]:
    """The index and span of each of `count` marks that `text` cites."""
    return [(int(cited[1]) - 1, cited.span()) for cited in _MARK.finditer(text) if 1 <= int(cited[1]) <= count]
