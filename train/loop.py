"""The training loop of every model: steps, checkpoints, validations and the result."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from deixis.data.corpus import Corpus
from deixis.data.identity import ImageSet
from deixis.data.loader import Fault
from deixis.model.checkpoint import HISTORY, TRAINED_IMAGES, WEIGHTS
from deixis.model.files import read_json
from deixis.model.tensors import TensorReader
from deixis.train import checkpoints, ranks, saving
from deixis.train.checkpoints import Progress
from deixis.train.logs import StageLog
from deixis.train.recipe import Recipe
from deixis.train.run_folder import Job, RunFolder
from deixis.train.sharding import NotFinite, ShardedEngine
from deixis.train.stopping import stop_requests
from deixis.train.validation import Validation

Result = TypeVar("Result")
_FAIR_TRIAL = 20_000  # samples: a share of fewer would let one early bad image stop a long run


class Trainer(ABC):
    def __init__(
        self,
        stage: Job,
        engine: ShardedEngine,
        checkpoint: Path | None,
        source: Path | None,
        recipe: Recipe,
        corpus: Corpus,
        run: RunFolder,
    ) -> None:
        """`source` is the model that it started from. The engine's network holds the weights of `checkpoint`."""
        self.stage, self.engine, self.plan, self.source = stage, engine, engine.plan, source
        self.recipe, self.corpus, self.run, self.folder = recipe, corpus, run, run.stage(stage)
        self.earlier: Any = TensorReader(source, WEIGHTS) if source else {}
        if checkpoint:
            self.progress = saving.resume(self.engine, checkpoint)
            ranks.say(f"{self.folder.name}: resuming after step {self.progress.steps_done}")
        else:
            self.progress = Progress()
            self.engine.restore_weights(self.earlier)
        ranks.on_first(lambda: checkpoints.prune(self.folder))
        if needed := self.engine.loader.cache_bytes():
            ranks.say(
                f"{self.folder.name}: frozen encoders' features take up to {needed / 1e9:.2f} GB; "
                f"the cache may hold {self.engine.cache.budget / 1e9:.2f} GB (engine.cache_gb)"
            )

    def train(self, max_steps: int | None) -> int:
        """Train to the stage's end, or for `max_steps` and save. Gives the number of steps taken."""
        total, first = self.plan.schedule.steps, self.progress.steps_done
        last = min(total, first + (max_steps or total))
        left_out = self.recipe.engine.skip_steps.get(self.stage, ())
        with ExitStack() as stack:
            log = stack.enter_context(closing(StageLog(self.folder, first, total))) if ranks.is_first() else None
            is_asked_to_stop = stack.enter_context(stop_requests())
            steps = stack.enter_context(closing(self.engine.train(first, last, self.plan.rate_factor, left_out)))
            # A checkpoint comes before its step's validation, which may be long, so a resumed run starts with that.
            validation = self._validate(log) if self._validates() else None
            saved = time.monotonic()
            for values, faults in self._naming_the_remedy(steps):
                is_due = time.monotonic() - saved >= 60 * self.recipe.engine.save_minutes
                # The launcher signals one rank at a time, and clocks differ.
                all_faults, dues, stops = zip(*ranks.gather((faults, is_due, is_asked_to_stop())), strict=True)
                done = self._advance(values, [*chain(*all_faults)], log)
                pauses = any(stops) or done == last < total
                if self._validates() or pauses or (any(dues) and done < total):
                    saving.save_checkpoint(self.engine, self.folder, self.progress)
                    saved = time.monotonic()
                if any(stops):
                    self._stop()
                validation = self._validate(log) if self._validates() and not pauses else None
            if last == total:
                self._finish(validation)
            if any(ranks.gather(is_asked_to_stop())):
                self._stop()
        self.engine.close()
        return last - first

    def _validates(self) -> bool:
        done = self.progress.steps_done
        return bool(done and len(self.corpus.validation)) and self.plan.validates_after(done)

    def _naming_the_remedy(self, steps: Iterator[Result]) -> Iterator[Result]:
        try:
            yield from steps
        except NotFinite as error:
            step, earlier = self.progress.steps_done + 1, self.recipe.engine.skip_steps.get(self.stage, [])
            ranks.fail(
                f"{self.folder.name}: step {step}: {error}. Nothing of it was saved; to go on without those samples, "
                f"add 'engine.skip_steps.{self.stage}={[*earlier, step]}'"
            )

    def _advance(self, values: dict[str, float], faults: list[Fault], log: StageLog | None) -> int:
        """Count and log a step. Gives its number."""
        done = self.progress.steps_done + 1
        skipped = self.progress.skipped_samples + sum(fault.samples for fault in faults)
        self.progress = self.progress.model_copy(update={"steps_done": done, "skipped_samples": skipped})
        if log:
            log.faults(done, faults)
            log.step(done, values | {"skipped_samples": skipped})
        share = self.recipe.engine.max_skipped
        judged = max(values["samples"], min(self.plan.schedule.samples, _FAIR_TRIAL))
        if skipped > share * judged and (latest := [fault.cause for fault in faults if fault.samples]):
            ranks.fail(
                f"{self.folder.name}: {skipped:,} samples were unusable, which is more than {share:.1%} of {judged:,} "
                f"(engine.max_skipped). log.jsonl names them all; the latest is {latest[-1]}"
            )
        return done

    def _stop(self) -> NoReturn:
        ranks.say(
            f"{self.folder.name}: saved and stopped after step {self.progress.steps_done}; the same command goes on"
        )
        raise ranks.Stopped

    @abstractmethod
    def _validation(self) -> Validation: ...

    @abstractmethod
    def _describe(self) -> tuple[Any, list[str]]:
        """The model's manifest, and the tasks that it was trained on."""

    def _validate(self, log: StageLog | None) -> Validation:
        step, best = self.progress.steps_done, self.progress.best_score
        validation = self._validation()
        if log:
            log.validation(
                step, {name: score["value"] for name, score in validation.scores.items()}, validation.pictures
            )
        merit = validation.merit()
        if self.plan.recipe.keep == "best" and self.progress.best_step != step and (best is None or merit >= best):
            self._save_model(checkpoints.best_model(self.folder, step), validation)
            self.progress = self.progress.model_copy(update={"best_step": step, "best_score": merit})
        return validation

    def _finish(self, validation: Validation | None) -> None:
        model, best_step = self.run.model(self.stage), self.progress.best_step
        if best_step is None:
            self._save_model(model, validation)
        else:
            ranks.on_first(lambda: checkpoints.best_model(self.folder, best_step).rename(model))
        ranks.on_first(lambda: checkpoints.prune(self.folder, kept=0))

    def _save_model(self, folder: Path, validation: Validation | None) -> None:
        (manifest, tasks), steps = self._describe(), self.progress.steps_done
        entry = {
            "stage": self.stage,
            "trained": list(self.plan.rates),
            "tasks": tasks,
            "images": len(self.corpus.train),
            "steps": steps,
            "samples": min(steps * self.plan.schedule.batch, self.plan.schedule.samples),
            "skipped_samples": self.progress.skipped_samples,
            "kept": self.plan.recipe.keep,
            "validation_images": len(self.corpus.validation),
            "scores": validation.scores if validation else {},
        }
        earlier = self.source
        images = self.corpus.images() | (ImageSet.read(earlier / TRAINED_IMAGES) if earlier else ImageSet())
        notes = {HISTORY: [*(read_json(earlier / HISTORY) if earlier else []), entry], TRAINED_IMAGES: images.to_json()}
        saving.save_model(self.engine, folder, manifest, self.earlier, notes, self.run.path)
