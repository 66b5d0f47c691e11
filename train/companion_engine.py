"""The engine and the trainer for the recognizer and the captioner, which differ in their `Lesson` alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import datasets
import numpy as np
import torch
from torch import Tensor, nn

from deixis.data.corpus import Corpus
from deixis.data.feature_cache import EncoderFeed, EncoderInput, FeatureCache
from deixis.data.image_loader import ImageBatch, ImageLoader
from deixis.data.records import Record
from deixis.data.schedule import Schedule
from deixis.eval.scoring import Score
from deixis.model.companions import Companion, CompanionManifest, load_companion_weights
from deixis.model.devices import choose_dtype
from deixis.model.errors import DeixisError
from deixis.model.nets.frozen import freeze_linears
from deixis.train import checkpoints, ranks
from deixis.train.loop import Trainer
from deixis.train.memory import DEFAULT_ROW
from deixis.train.pacing import Plan
from deixis.train.recipe import EngineSettings, Recipe
from deixis.train.run_folder import RunFolder
from deixis.train.sharding import ShardedEngine
from deixis.train.speed import Speedometer
from deixis.train.validation import Validation


class Lesson(ABC):
    """A network with its samples and losses. `sample` and `pack` may run in worker processes."""

    kind: ClassVar[Companion]
    material: ClassVar[str]  # what a record must have
    network: Any
    encoder: Any  # frozen
    owned: list[nn.Module]  # the rest, which is DeepSpeed's
    weights: dict[str, float]  # of each loss
    tokens_per_image: int  # about
    stand_in: Any  # a sample, for a pass that has no weight

    @abstractmethod
    def __init__(self, config: Any, recipe: Any, engine: EngineSettings, dtype: torch.dtype) -> None: ...

    @staticmethod
    @abstractmethod
    def can_use(record: Record) -> bool: ...

    @abstractmethod
    def sample(self, record: Record, rng: np.random.Generator) -> Any: ...

    @abstractmethod
    def pack(self, samples: Sequence[Any]) -> Any: ...

    @abstractmethod
    def count(self, targets: Any) -> tuple[int, int]:
        """What all losses are divided by, and the tokens."""

    @abstractmethod
    def losses(self, targets: Any, features: Tensor, training: bool) -> dict[str, Tensor]:
        """Summed; `language` is among them."""

    @abstractmethod
    def calibrate(self, loader: ImageLoader, cache: FeatureCache) -> None:
        """Set a new network's first weights from the training data, alike on every rank."""


@dataclass(frozen=True)
class CompanionPlan(Plan):
    recipe: Any
    schedule: Schedule
    rates: dict[str, float]

    @classmethod
    def of(cls, lesson: type[Lesson], recipe: Any, corpus: Corpus, seed: int) -> "CompanionPlan":
        counts, repeats = _usable(lesson, corpus.train), corpus.train.data.column("repeats").to_numpy()
        if not counts.any():
            raise DeixisError(f"{lesson.kind}: the data has no image with {lesson.material}")
        samples = recipe.samples or math.ceil(recipe.epochs * (counts @ repeats))
        return cls(recipe, Schedule(counts, recipe.batch, samples, seed, repeats), dict(sorted(recipe.train.items())))


def _usable(lesson: type[Lesson], records: datasets.Dataset) -> np.ndarray:
    return np.array([bool(record["image"]) and lesson.can_use(record) for record in records], int)


class _Objective(nn.Module):
    def __init__(self, lesson: Lesson, cache: FeatureCache) -> None:
        super().__init__()
        self.lesson, self.cache, self.owned = lesson, cache, nn.ModuleList(lesson.owned)

    def forward(self, batch: ImageBatch) -> dict[str, Tensor]:
        device = self.lesson.network.device
        features = self.cache.encode(self.lesson.encoder, batch.inputs, device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(batch.seed)  # so that a resumed run draws the same
            losses = self.lesson.losses(batch.targets, features, torch.is_grad_enabled())
        return {name: loss * bool(batch.origins) for name, loss in losses.items()}


class CompanionEngine(ShardedEngine):
    counts = ("labels", "tokens")

    def __init__(
        self, lesson: Lesson, plan: Plan, corpus: Corpus, settings: EngineSettings, cache: Path, is_new: bool
    ) -> None:
        network, device = lesson.network, ranks.device()
        dtype = choose_dtype(settings.precision, device)
        network.place(device, dtype)
        super().__init__(network, plan, settings, cache)
        self.lesson, self.speedometer = lesson, Speedometer(network, ranks.count())
        feed = EncoderFeed.of(lesson.encoder, cache if settings.cache_gb else None)
        freeze_linears(lesson.encoder)
        blank = torch.zeros(lesson.encoder.grid**2, lesson.encoder.width, dtype=dtype)
        self.loader = ImageLoader(
            records=corpus.train,
            schedule=plan.schedule,
            feed=feed,
            sample=lesson.sample,
            pack=lesson.pack,
            images_per_pass=max(1, (settings.row_tokens or DEFAULT_ROW) // lesson.tokens_per_image),
            stand_in=ImageBatch(lesson.pack([lesson.stand_in]), [EncoderInput(features=blank)], []),
            rank=ranks.rank(),
            ranks=ranks.count(),
        )
        if is_new:
            with torch.no_grad():
                lesson.calibrate(self.loader, self.cache)
        self._start(_Objective(lesson, self.cache), dtype)

    def _count(self, batch: ImageBatch) -> Sequence[int]:
        return self.lesson.count(batch.targets)

    def _weigh(self, loss: str) -> tuple[str, float]:
        return "labels", self.lesson.weights[loss]


class CompanionTrainer(Trainer):
    engine: CompanionEngine

    def __init__(
        self,
        kind: type[Lesson],
        config: Any,
        plan: Plan,
        earlier: Path | None,
        recipe: Recipe,
        corpus: Corpus,
        run: RunFolder,
    ) -> None:
        """It goes on from the weights in `earlier`, if there is one."""
        checkpoint = ranks.on_first(lambda: checkpoints.newest_whole(run.stage(kind.kind)))
        torch.manual_seed(recipe.seed)
        lesson = kind(config, plan.recipe, recipe.engine, choose_dtype(recipe.engine.precision, ranks.device()))
        if stored := checkpoint or earlier:
            load_companion_weights(lesson.network, stored)
        engine = CompanionEngine(lesson, plan, corpus, recipe.engine, run.cache, is_new=not stored)
        super().__init__(kind.kind, engine, checkpoint, earlier, recipe, corpus, run)

    def _validation(self) -> Validation:
        engine, records = self.engine, self.corpus.validation
        if not (counts := _usable(type(engine.lesson), records)).any():
            return Validation({}, {})
        schedule = Schedule(counts, self.plan.recipe.batch, int(counts.sum()), seed=0)
        loader = replace(engine.loader, records=records, schedule=schedule)
        with torch.no_grad():
            steps = [engine.measure(step.batches) for step in loader.steps(0, workers=0)]
        labels = int(sum(step["labels"] for step in steps))
        loss = sum(step["language"] * step["labels"] for step in steps) / max(1, labels)
        return Validation({"language_loss": Score(value=loss, count=labels)} if labels else {}, {})

    def _describe(self) -> tuple[CompanionManifest, list[str]]:
        lesson = self.engine.lesson
        return CompanionManifest(kind=lesson.kind, model=lesson.network.config), [lesson.material]
