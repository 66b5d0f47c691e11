"""Running stages in order, each from the files that the one before wrote."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deixis.data import demo
from deixis.data.corpus import Corpus, former_fingerprint, prepare_corpus
from deixis.model.checkpoint import HISTORY, WEIGHTS, Manifest, find_model, read_manifest
from deixis.model.companions import COMPANIONS
from deixis.model.errors import DeixisError, blame
from deixis.model.files import hash_files, read_json
from deixis.model.hub import pin
from deixis.model.nets.families import tower_side
from deixis.model.tensors import TensorReader
from deixis.model.tiny import SCHEMES, resolve_source
from deixis.train import checkpoints, ranks
from deixis.train.field_stage import open_scene, run_field_stage
from deixis.train.logs import read_log
from deixis.train.plan import StagePlan
from deixis.train.recipe import STAGES, Recipe, Stage, folder_name
from deixis.train.run_folder import Job, RunFolder, job_name
from deixis.train.trainer import StageTrainer, Start


class Pipeline:
    """The first of `stages` starts from `init`, or else from the run's last earlier stage, or from base models."""

    def __init__(self, stages: Sequence[Stage], recipe: Recipe, run: RunFolder, init: str | None) -> None:
        self.stages, self.recipe, self.run = stages, recipe, run
        self.source = ranks.on_first(lambda: find_model(init) if init else run.latest_model(stages[0]))
        if self.source is None and recipe.init:
            self.source = ranks.on_first(lambda: find_model(recipe.init))

    def train(self) -> bool:
        """Run stages 1 to 4, as far as they were asked for. False if `engine.stop_after` cut them short."""
        recipe, run = self.recipe, self.run
        wanted = [stage for stage in self.stages if stage != "field"]
        for stage in wanted:
            if getattr(recipe, stage) is None:
                ranks.say(f"{folder_name(stage)}: skipped, as the recipe has no {stage} section")
        stages = [stage for stage in wanted if getattr(recipe, stage)]
        if not stages:
            return True

        # All data and settings are checked before any large model is loaded.
        corpus = self._corpus()
        plans = ranks.on_first(lambda: self._plan(stages, corpus))
        steps_left = recipe.engine.stop_after
        for stage, plan in zip(stages, plans, strict=True):
            if steps_left == 0:
                return False
            start = ranks.on_first(lambda: self._begin(stage, plan, corpus))  # noqa: B023
            if start:
                taken = StageTrainer(stage, plan, start, recipe, corpus, run).train(steps_left)
                gc.collect()
                steps_left = None if steps_left is None else steps_left - taken
            if not ranks.on_first(run.model(stage).exists):
                return False
            self.source = run.model(stage)
            self._report(stage)
        return steps_left != 0 or "field" not in self.stages

    def build_field(self) -> None:
        """Stage 5."""
        name, scene, folder = folder_name("field"), ranks.on_first(self._scene), self.run.field
        if scene is None:
            ranks.say(f"{name}: skipped, as no scene was given; set field.scene=PATH")
            return
        if self.source is None and self.recipe.field.needs_checkpoint:
            ranks.fail(f"{name} needs a trained model: run the earlier stages first, or pass --init")
        run_field_stage(scene, self.recipe, self.run, self.source, self._source_hash)
        ranks.say(f"{name}: finished; the field is in {folder}")

    def _corpus(self) -> Corpus:
        recipe, run = self.recipe, self.run
        corpus = Corpus.open(ranks.on_first(lambda: prepare_corpus(recipe.data, run.data, self._tower_side())))
        ranks.say(
            f"data: {len(corpus.train):,} records to train on and {len(corpus.validation):,} to validate on; "
            f"{corpus.removed:,} removed for showing a validation or evaluation image"
        )
        self._report_unreadable(corpus)
        return corpus

    def _report_unreadable(self, corpus: Corpus) -> None:
        bad, share = corpus.unreadable, self.recipe.engine.max_skipped
        if len(bad) > share * (total := len(bad) + len(corpus.train) + len(corpus.validation)):
            ranks.fail(
                f"{len(bad):,} of {total:,} records have an unreadable image, which is more than {share:.1%} "
                f"(engine.max_skipped). `deixis data check --images` names them all; the first is {bad[0]}"
            )
        if bad:
            ranks.say("\n".join([f"data: {len(bad):,} records skipped for an unreadable image:", *bad]))

    def _manifest(self) -> Manifest:
        """Of the model that the next stage starts from."""
        return read_manifest(self.source) if self.source else Manifest(model=self.recipe.model)

    def _tower_side(self) -> int:
        model = self._manifest().model
        return tower_side(resolve_source(model.tower or model.backbone, self.run.base), model.image_side)

    def _scene(self) -> Path | None:
        scene = self.recipe.field.scene
        if scene == demo.STEREO_SCENE:
            return demo.write_stereo_scene(self.run.data / "stereo")
        return Path(scene).expanduser() if scene else None

    def _plan(self, stages: Sequence[Stage], corpus: Corpus) -> list[StagePlan]:
        if "field" in self.stages and (scene := self._scene()):
            open_scene(scene, self.recipe, self.run)
        manifest = self._manifest()
        trained, plans = set(manifest.trained), []
        for stage in stages:
            with blame(folder_name(stage)):
                plans.append(
                    StagePlan.of(getattr(self.recipe, stage), corpus, manifest.model, trained, self.recipe.seed)
                )
            trained |= plans[-1].rates.keys()
        return plans

    def _begin(self, stage: Stage, plan: StagePlan, corpus: Corpus) -> Start | None:
        """Where the stage starts, or None if it has finished."""
        recipe, name = self.recipe, folder_name(stage)
        settings: dict[str, Any] = {
            stage: plan.recipe.model_dump(mode="json"),
            "lora": recipe.lora.model_dump() if "lora" in plan.rates else None,
            "model": None if self.source else recipe.model.model_dump(mode="json"),
        }
        if not self._hold(stage, settings, corpus):
            return None
        tasks = ", ".join(f"{count:,} {task}" for task, count in plan.samples_by_task.items())
        ranks.say(f"{name}: training {', '.join(plan.rates)} from {self.source or recipe.model.backbone}")
        ranks.say(f"{name}: {plan.schedule.samples:,} samples; one visit to each record gives {tasks}")
        if plan.idle:
            ranks.say(f"{name}: nothing in the data trains {', '.join(plan.idle)}")
        if self.source:
            return Start(self._manifest(), self.source)
        return Start(Manifest(model=recipe.model.model_copy(update=self._located(stage))))

    def _hold(self, stage: Job, settings: dict[str, Any], corpus: Corpus) -> bool:
        """Record what `stage` starts with, or check that it is unchanged. False if the stage has finished."""
        recipe, run = self.recipe, self.run
        settings = settings | {"seed": recipe.seed, "starting_weights": self._source_hash()}
        settings |= {"data": corpus.fingerprint, "data_parts": corpus.parts}
        has_progress = run.has_progress(stage)
        # A resumed stage keeps the commits that it began with, whatever the hub serves by now.
        settings["pinned"] = run.settings(stage)["pinned"] if has_progress else self._pins()
        if has_progress and "data_parts" not in run.settings(stage):  # begun by release 0.1
            settings["data"] = former_fingerprint(recipe.data, run.data)
        run.hold_to(stage, settings, has_progress)
        if run.model(stage).exists():
            checkpoints.prune(run.stage(stage), kept=0)
            return False
        if has_progress:
            # Mending a photograph that the run has had to skip is no change of data.
            skipped = "\n".join({entry.get("cause", "") for entry in read_log(run.stage(stage))})
            if changed := next((path for path in corpus.changed_images() if path not in skipped), None):
                raise DeixisError(f"{changed} has changed or gone since {run.stage(stage)} began; restore it")
        return True

    def _base_sources(self) -> dict[str, str]:
        return {} if self.source else self.recipe.model.sources()

    def _pins(self) -> dict[str, str]:
        return {key: pin(source) for key, source in self._base_sources().items() if not source.startswith(SCHEMES)}

    def _located(self, stage: Job) -> dict[str, str]:
        pinned = self.run.settings(stage)["pinned"]
        return {key: pinned.get(key) or resolve_source(one, self.run.base) for key, one in self._base_sources().items()}

    def _source_hash(self) -> str | None:
        return hash_files(TensorReader(self.source, WEIGHTS).paths) if self.source else None

    def _report(self, stage: Job) -> None:
        if ranks.is_first():
            entry = read_json(self.run.model(stage) / HISTORY)[-1]
            scores = "".join(f", {name} {score['value']:.3f}" for name, score in entry["scores"].items())
            skipped = f"; {count:,} samples skipped" if (count := entry.get("skipped_samples")) else ""
            ranks.say(f"{job_name(stage)}: finished; kept step {entry['steps']}{scores}{skipped}")


def run_stages(jobs: Sequence[Job], recipe: Recipe, out: Path, init: str | None = None) -> None:
    """Inside `ranks.process_group()`."""
    from deixis.train.companion_pipeline import CompanionPipeline

    run, stages = RunFolder(out), [stage for stage in STAGES if stage in jobs]
    ranks.on_first(run.claim)
    try:
        if not all(ranks.gather(run.exists())):
            ranks.fail(f"{run.path} is not the same folder on every node; choose one on a shared file system")
        pipelines = [Pipeline(stages, recipe, run, init)] if stages else []
        pipelines += [CompanionPipeline(kind, recipe, run, init) for kind in COMPANIONS if kind in jobs]
        if not all(pipeline.train() for pipeline in pipelines):
            ranks.say("stopped at engine.stop_after; the same command goes on from here")
        elif "field" in stages:
            pipelines[0].build_field()
    finally:
        run.release()
