"""Stages 1 to 4: one trainer, told apart by their recipes."""

from dataclasses import dataclass
from pathlib import Path

import torch

from deixis.data.corpus import Corpus
from deixis.data.tasks import PLAIN_TASKS
from deixis.model.checkpoint import Manifest, load_network, load_weights
from deixis.model.devices import choose_dtype
from deixis.model.nets.matching_head import MatchingHead
from deixis.model.network import GroundedNetwork
from deixis.train import checkpoints, ranks
from deixis.train.engine import Engine
from deixis.train.loop import Trainer
from deixis.train.plan import StagePlan
from deixis.train.recipe import Recipe, Stage
from deixis.train.run_folder import RunFolder
from deixis.train.validation import Validation, validate


@dataclass(frozen=True)
class Start:
    """What a stage begins with: an earlier model, or base models alone."""

    manifest: Manifest
    folder: Path | None = None


class StageTrainer(Trainer):
    engine: Engine
    plan: StagePlan

    def __init__(self, stage: Stage, plan: StagePlan, start: Start, recipe: Recipe, corpus: Corpus, run: RunFolder):
        self.plan, self.start, self.recipe = plan, start, recipe
        checkpoint = ranks.on_first(lambda: checkpoints.newest_whole(run.stage(stage)))
        engine = Engine(self._network(checkpoint), plan, corpus, recipe.engine, run.cache)
        super().__init__(stage, engine, checkpoint, start.folder, recipe, corpus, run)

    def _network(self, checkpoint: Path | None) -> GroundedNetwork:
        torch.manual_seed(self.recipe.seed)
        # Weights are read in the engine's number format; trained ones get their fp32 values back from the files.
        dtype = choose_dtype(self.recipe.engine.precision, ranks.device())
        start = self.start
        network = load_network(start.folder, dtype) if start.folder else GroundedNetwork(start.manifest.model, dtype)
        if "lora" in self.plan.rates and network.lora is None:
            network.add_lora(self.recipe.lora)
        if (
            isinstance(network.head, MatchingHead)
            and network.aligner
            and "head" in self.plan.rates.keys() - network.trained
        ):
            network.head.begin(network.aligner.phrases)
        if "tile" in self.plan.samples_by_task:
            network.config = network.config.model_copy(update={"tiles": True})
        if (PLAIN_TASKS & self.plan.samples_by_task.keys() and "lora" in self.plan.rates) or "llm" in self.plan.rates:
            network.config = network.config.model_copy(update={"plain_chat": None})
        if checkpoint:
            load_weights(network, self.plan.rates, checkpoint)
        return network

    def _validation(self) -> Validation:
        return validate(self.engine, self.corpus)

    def _describe(self) -> tuple[Manifest, list[str]]:
        network, stored = self.engine.network, sorted({*self.start.manifest.stored, *self.plan.rates})
        manifest = Manifest(model=network.config, lora=network.lora, trained=sorted(network.trained), stored=stored)
        return manifest, list(self.plan.samples_by_task)
