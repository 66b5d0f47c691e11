"""What a benchmark is: a reader of questions, a way to ask them, and a way to mark the answers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from PIL import Image

from deixis.eval.answers import Answer, Expected, Row
from deixis.eval.cases import Case
from deixis.eval.graders import Graders
from deixis.eval.options import Options, flag
from deixis.eval.statistics import Marks, Metric
from deixis.model.errors import DeixisError
from deixis.model.results import Instance, Reply

if TYPE_CHECKING:
    from deixis.model.grounded import GroundedModel

MAX_INSTANCES = 100  # as COCO scores them


class Benchmark(ABC):
    protocol: str
    metrics: Mapping[str, Metric]
    ranked_by: ClassVar[tuple[str, ...]]  # a report sorts cases by the first of these marks that each has
    expects: ClassVar[Expected] = "text"
    takes: ClassVar[tuple[str, ...]] = ()  # its options
    max_new_tokens: ClassVar[int] = 128
    needs_base: ClassVar[bool] = False  # whether the base model's answer is put in each case's notes, as `base`

    def __init__(self, options: Options, images: Path | None = None) -> None:
        if foreign := options.changed().keys() - self.takes:
            raise DeixisError(f"this benchmark does not take {flag(min(foreign))}")
        self.options, self.images = options, images

    @abstractmethod
    def read(self, path: Path) -> list[Case]:
        """From a file or a folder. Images are not opened unless the labels cannot be read without them."""

    def ask(self, model: "GroundedModel", image: Image.Image, cases: Sequence[Case]) -> list[Row]:
        """All of one image's cases together. Unless a benchmark says otherwise, each is a question for plain chat."""
        return [{"text": reply.text} for reply in self.chat(model, image, cases)]

    @abstractmethod
    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        """All the cases of one split. A missing or unparsable answer comes as an empty one, with its `fault`."""

    def chat(
        self, model: "GroundedModel", image: Image.Image, cases: Sequence[Case], grounded: bool = False
    ) -> list[Reply]:
        """Questions that several splits share are asked once."""
        keys = [case.key if case.pointers else case.text for case in cases]
        asked = dict(zip(keys, cases, strict=True))
        if not asked:
            return []
        replies = model.chat_many(
            image,
            [f"{case.text}\n{self.options.instruction}".strip() for case in asked.values()],
            [case.regions() for case in asked.values()],
            grounded,
            max_new_tokens=self.options.max_new_tokens or self.max_new_tokens,
        )
        by_key = dict(zip(asked, replies, strict=True))
        return [by_key[key] for key in keys]


def ground(
    model: "GroundedModel", image: Image.Image, phrases: Sequence[str], threshold: float | None, limit: int
) -> list[list[Instance]]:
    """Each phrase's instances, best first. A phrase that comes twice is asked once."""
    groundings = model.ground(image, list(dict.fromkeys(phrases)), threshold, limit=limit) if phrases else []
    found = {grounding.phrase: grounding.instances for grounding in groundings}
    return [found[phrase] for phrase in phrases]
