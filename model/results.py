"""What the model gives back. Coordinates are pixels of the displayed image."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deixis.model.compact_mask import CompactMask
from deixis.model.image import Box, Size


@dataclass(frozen=True, eq=False)
class Detection:
    """An instance before SAM has drawn its mask, in the pixels of the picture or tile that it was found in."""

    box: Box
    score: float
    prompt: Any = None  # the <seg> state as a further prompt for SAM, [its width]


@dataclass(frozen=True, eq=False)
class Instance:
    box: Box
    compact_mask: CompactMask = field(repr=False)
    score: float

    @property
    def mask(self) -> np.ndarray:
        """bool [height, width], made anew on each use."""
        return self.compact_mask.expand()

    def moved(self, left: int, top: int, size: Size) -> "Instance":
        """An instance of a tile, as one of the image of `size` that it was cut from."""
        x1, y1, x2, y2 = self.box
        return Instance(
            (x1 + left, y1 + top, x2 + left, y2 + top), self.compact_mask.moved(left, top, size), self.score
        )

    def summary(self) -> dict[str, Any]:
        box = [round(value, 1) for value in self.box]
        return {"box": box, "score": round(self.score, 4), "area": self.compact_mask.area}


@dataclass(frozen=True)
class Grounding:
    phrase: str
    span: tuple[int, int]  # the phrase is text[start:end] of its reply
    instances: list[Instance]  # best first; empty when the thing is absent

    def summary(self) -> dict[str, Any]:
        return {"phrase": self.phrase, "span": self.span, "instances": [one.summary() for one in self.instances]}


@dataclass(frozen=True)
class Label:
    text: str
    score: float  # its probability among all labels, which sum to 1

    def summary(self) -> dict[str, Any]:
        return {"text": self.text, "score": float(f"{self.score:.4g}")}


@dataclass(frozen=True, eq=False)
class WordAttention:
    word: str
    map: np.ndarray = field(repr=False)  # float [rows, columns] of equal cells over the whole image; it sums to 1

    def peak(self, size: Size) -> tuple[float, float]:
        """x, y of the middle of the strongest cell, in an image of `size`."""
        (rows, columns), (row, column) = self.map.shape, divmod(int(self.map.argmax()), self.map.shape[1])
        return (column + 0.5) / columns * size[0], (row + 0.5) / rows * size[1]

    def summary(self) -> dict[str, Any]:
        return {"word": self.word, "map": self.map.astype(float).round(4).tolist()}


@dataclass(frozen=True)
class Reply:
    text: str  # without markup
    groundings: list[Grounding]
    attention: list[WordAttention] = field(default_factory=list)  # for each word, if it was asked for

    def summary(self) -> dict[str, Any]:
        summary = {"text": self.text, "groundings": [grounding.summary() for grounding in self.groundings]}
        return summary | ({"attention": [one.summary() for one in self.attention]} if self.attention else {})
