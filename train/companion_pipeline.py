"""Training the recognizer or the captioner in a run. Neither depends on the run's other stages."""

from typing import Any

from deixis.data.corpus import Corpus
from deixis.data.identity import ImageSet
from deixis.eval.fingerprint import hash_companion, hash_source
from deixis.model.checkpoint import HISTORY, TRAINED_IMAGES, Manifest, find_folder, write_manifest
from deixis.model.companions import (
    CaptionerConfig,
    Companion,
    RecognizerConfig,
    find_companion,
    read_companion,
)
from deixis.model.errors import DeixisError
from deixis.model.files import atomic_folder, read_json, write_json
from deixis.train import ranks
from deixis.train.captioner_lesson import CaptionerLesson, choose_words
from deixis.train.companion_engine import CompanionPlan, CompanionTrainer, Lesson
from deixis.train.pipeline import Pipeline
from deixis.train.recipe import Recipe
from deixis.train.recognizer_lesson import RecognizerLesson
from deixis.train.run_folder import RunFolder

_LESSONS: dict[Companion, type[Lesson]] = {"recognizer": RecognizerLesson, "captioner": CaptionerLesson}
_ANY_SIDE = 512  # of a tower, for counts that these two do not read


class CompanionPipeline(Pipeline):
    """With `init`, it goes on from that release's own, if there is one; a new recognizer gets its backbone."""

    def __init__(self, kind: Companion, recipe: Recipe, run: RunFolder, init: str | None) -> None:
        self.kind, self.recipe, self.run, self.section = kind, recipe, run, getattr(recipe, kind)
        if self.section is None:
            ranks.fail(f"the recipe has no {kind} section; try --recipe {kind}")
        if kind == "captioner" and recipe.engine.zero == 3:
            ranks.fail("the captioner needs engine.zero=1 or 2, since ranks run its LSTM different numbers of times")
        self.source = ranks.on_first(lambda: find_folder(init) if init else None)
        self.earlier = find_companion(kind, self.source) if self.source else None

    def train(self) -> bool:
        kind, recipe, lesson = self.kind, self.recipe, _LESSONS[self.kind]
        corpus = self._corpus()
        plan = ranks.on_first(lambda: CompanionPlan.of(lesson, self.section, corpus, recipe.seed))
        if config := ranks.on_first(lambda: self._config(corpus)):
            ranks.say(f"{kind}: {plan.schedule.samples:,} visits to {plan.schedule.counts.sum():,} images")
            trainer = CompanionTrainer(lesson, config, plan, self.earlier, recipe, corpus, self.run)
            trainer.train(recipe.engine.stop_after)
        if finished := ranks.on_first(self.run.model(kind).exists):
            ranks.on_first(self._write_holder)
            self._report(kind)
        return finished

    def _config(self, corpus: Corpus) -> Any:
        """None if it has finished."""
        shape: dict[str, Any] = dict(self.section.model)
        settings: dict[str, Any] = {self.kind: self.section.model_dump(mode="json")}
        stored = self.run.settings(self.kind) if self.run.has_progress(self.kind) else {}
        settings |= {"backbone": None if self.source or self.kind == "captioner" else self.recipe.model.backbone}
        if not self._hold(self.kind, settings | {"init": stored.get("init", self.source and str(self.source))}, corpus):
            return None
        if self.earlier:
            ranks.say(f"{self.kind}: going on from {self.earlier}, whose shape it keeps")
            return read_companion(self.kind, self.earlier)
        if self.kind == "captioner":
            words = choose_words(corpus.train, self.section.min_word_count)
            return CaptionerConfig.model_validate({**shape, **self._located(self.kind), "words": words})
        model = self._manifest().model
        if model.tower:
            raise DeixisError("the recognizer needs a backbone that already sees, and model.tower makes a new one")
        backbone = self._located(self.kind).get("backbone", model.backbone)
        return RecognizerConfig(**shape, backbone=backbone, image_side=model.image_side)

    def _write_holder(self) -> None:
        """A recognizer is used through a grounded model. For a run that has none, this is one of base models alone."""
        folder, run = self.run.holder, self.run
        if self.kind == "recognizer" and not self.source and not folder.exists():
            with atomic_folder(folder) as draft:
                model = self.recipe.model.model_copy(update=self._located(self.kind))
                write_manifest(draft, Manifest(model=model), run.path)
                write_json(draft / HISTORY, read_json(run.model(self.kind) / HISTORY))
                write_json(draft / TRAINED_IMAGES, ImageSet().to_json())

    def _base_sources(self) -> dict[str, str]:
        if self.kind == "captioner":
            return {} if self.earlier else self.section.model.sources()
        return super()._base_sources()

    def _source_hash(self) -> str | None:
        if self.earlier:
            return hash_companion(self.kind, self.earlier)
        return hash_source(self._manifest().model.backbone) if self.source and self.kind == "recognizer" else None

    def _tower_side(self) -> int:
        return _ANY_SIDE
