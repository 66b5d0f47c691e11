"""Stages 1 to 4: one loop, told apart by their recipes."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from deixis.data.corpus import Corpus
from deixis.data.identity import ImageSet
from deixis.model.checkpoint import HISTORY, TRAINED_IMAGES, WEIGHTS, Manifest, load_network, load_weights
from deixis.model.devices import choose_dtype
from deixis.model.files import read_json
from deixis.model.network import GroundedNetwork
from deixis.model.tensors import TensorReader
from deixis.train import ranks, saving
from deixis.train.engine import Engine
from deixis.train.logs import StageLog
from deixis.train.plan import StagePlan
from deixis.train.recipe import Recipe, Stage
from deixis.train.run_folder import RunFolder
from deixis.train.saving import Progress
from deixis.train.validation import Validation, validate


@dataclass(frozen=True)
class Start:
    """What a stage begins with: an earlier model, or base models alone."""

    manifest: Manifest
    folder: Path | None = None


class StageTrainer:
    def __init__(self, stage: Stage, plan: StagePlan, start: Start, recipe: Recipe, corpus: Corpus, run: RunFolder):
        self.stage, self.plan, self.start, self.recipe, self.corpus, self.run = stage, plan, start, recipe, corpus, run
        self.folder = run.stage(stage)
        checkpoint = saving.newest_checkpoint(self.folder)
        self.engine = Engine(self._network(checkpoint), plan, corpus, recipe.engine, run.cache)
        self.earlier: Any = TensorReader(start.folder, WEIGHTS) if start.folder else {}
        if checkpoint:
            self.progress = saving.resume(self.engine, checkpoint)
            ranks.say(f"{self.folder.name}: resuming after step {self.progress.steps_done}")
        else:
            self.progress = Progress()
            self.engine.restore_weights(self.earlier)
        ranks.on_first(lambda: saving.prune(self.folder, self.progress))
        if needed := self.engine.loader.cache_bytes():
            ranks.say(
                f"{self.folder.name}: frozen encoders' features take up to {needed / 1e9:.2f} GB; "
                f"the cache may hold {self.engine.cache.budget / 1e9:.2f} GB (engine.cache_gb)"
            )

    def train(self, max_steps: int | None) -> int:
        """Train to the stage's end, or for `max_steps` and save. Gives the number of steps taken."""
        schedule, first = self.plan.schedule, self.progress.steps_done
        last = min(schedule.steps, first + (max_steps or schedule.steps))
        log = StageLog(self.folder, first, schedule.steps) if ranks.is_first() else None
        saved = time.monotonic()
        for done, values in enumerate(self.engine.train(first, last, self.plan.rate_factor), start=first + 1):
            self.progress = self.progress.model_copy(update={"steps_done": done})
            if log:
                log.step(done, values)

            validation = (
                self._validate(log) if self.plan.validates_after(done) and len(self.corpus.validation) else None
            )
            is_due = time.monotonic() - saved >= 60 * self.recipe.engine.save_minutes or self.progress.best_step == done
            if done == schedule.steps:
                self._finish(validation)
            elif done == last or ranks.total(torch.tensor(int(is_due), device=ranks.device())):
                saving.save_checkpoint(self.engine, self.folder, self.progress)
                saved = time.monotonic()
        if log:
            log.close()
        self.engine.close()
        return last - first

    def _network(self, checkpoint: Path | None) -> GroundedNetwork:
        torch.manual_seed(self.recipe.seed)
        # Weights are read in the engine's number format; trained ones get their fp32 values back from the files.
        dtype = choose_dtype(self.recipe.engine.precision, ranks.device())
        start = self.start
        network = load_network(start.folder, dtype) if start.folder else GroundedNetwork(start.manifest.model, dtype)
        if "lora" in self.plan.rates and network.lora is None:
            network.add_lora(self.recipe.lora)
        if "tile" in self.plan.samples_by_task:
            network.config = network.config.model_copy(update={"tiles": True})
        if checkpoint:
            load_weights(network, self.plan.rates, checkpoint)
        return network

    def _validate(self, log: StageLog | None) -> Validation:
        step, best = self.progress.steps_done, self.progress.best_score
        validation = validate(self.engine, self.corpus)
        if log:
            log.validation(
                step, {name: score["value"] for name, score in validation.scores.items()}, validation.pictures
            )
        merit = validation.merit()
        if self.plan.recipe.keep == "best" and (best is None or merit >= best):
            self._save_model(saving.best_model(self.folder, step), validation)
            self.progress = self.progress.model_copy(update={"best_step": step, "best_score": merit})
        return validation

    def _finish(self, validation: Validation | None) -> None:
        model, best_step = self.run.model(self.stage), self.progress.best_step
        if best_step is None:
            self._save_model(model, validation)
        else:
            ranks.on_first(lambda: saving.best_model(self.folder, best_step).rename(model))
        ranks.on_first(lambda: saving.prune(self.folder, self.progress))

    def _save_model(self, folder: Path, validation: Validation | None) -> None:
        network, before, steps = self.engine.network, self.start.manifest, self.progress.steps_done
        stored = sorted({*before.stored, *self.plan.rates})
        manifest = Manifest(model=network.config, lora=network.lora, trained=sorted(network.trained), stored=stored)
        entry = {
            "stage": self.stage,
            "trained": list(self.plan.rates),
            "tasks": list(self.plan.samples_by_task),
            "images": len(self.corpus.train),
            "steps": steps,
            "samples": min(steps * self.plan.schedule.batch, self.plan.schedule.samples),
            "kept": self.plan.recipe.keep,
            "validation_images": len(self.corpus.validation),
            "scores": validation.scores if validation else {},
        }
        earlier = self.start.folder
        images = self.corpus.images() | (ImageSet.read(earlier / TRAINED_IMAGES) if earlier else ImageSet())
        notes = {HISTORY: [*(read_json(earlier / HISTORY) if earlier else []), entry], TRAINED_IMAGES: images.to_json()}
        saving.save_model(self.engine, folder, manifest, self.earlier, notes, self.run.path)
