"""A user's choices for an evaluation."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from deixis.model.errors import DeixisError

TrainedImages = Literal["refuse", "skip", "allow"]


@dataclass(frozen=True)
class Contestant:
    """The model that answers."""

    model: str | None = None
    base: bool = False  # the checkpoint's base model in its place
    true_boxes: str | None = None  # a SAM in its place
    one_at_a_time: bool = False
    trained_images: TrainedImages = "refuse"
    captioner: bool = False  # the attention captioner in its place
    commonest: tuple[Path, ...] = ()  # training labels, whose commonest are every answer


@dataclass(frozen=True)
class Options:
    """What changes a benchmark's questions or marks. Each takes a few, and the command's help explains them."""

    threshold: float | None = None
    absent: int | None = None
    phrases: Path | None = None
    task: tuple[str, ...] = ()
    min_area: float = 0
    by_grounding: bool = False
    instruction: str = ""
    max_new_tokens: int | None = None
    base_answers: Path | None = None
    tokenizer: str = "ptb"
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
    judge: str | None = None
    endpoint: str | None = None
    judge_temperature: float = 0.2
    rules: Path | None = None
    top_k: int = 10
    search: Literal["one-shot", "greedy", "beam"] = "one-shot"
    beams: int | None = None

    def __post_init__(self) -> None:
        if bool(self.judge) != bool(self.endpoint) or (self.rules and not self.judge):
            raise DeixisError("a judge needs both --judge, its model's name, and --endpoint, its address")

    def changed(self) -> dict[str, Any]:
        return {one.name: value for one in fields(self) if (value := getattr(self, one.name)) != one.default}

    def recorded(self) -> dict[str, Any]:
        """What a result says of them: no folders, and not the endpoint, whose address may hold a secret."""
        given = {name: value for name, value in self.changed().items() if name != "endpoint"}
        return {name: value.name if isinstance(value, Path) else value for name, value in given.items()}

    def for_asking(self) -> dict[str, Any]:
        """Those that change a model's answer to a given question."""
        asking = ("threshold", "absent", "by_grounding", "instruction", "max_new_tokens")
        rare = {name: value for name, value in self.changed().items() if name in ("top_k", "search", "beams")}
        return {name: getattr(self, name) for name in asking} | rare


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
