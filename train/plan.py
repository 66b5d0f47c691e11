"""What a stage will do, given its recipe and the data at hand."""

import math
from dataclasses import dataclass

import numpy as np

from deixis.data.corpus import Corpus, available
from deixis.data.schedule import Schedule
from deixis.data.tasks import PHRASE_TASKS, REGION_TASKS, Task
from deixis.model.config import ModelConfig, Part
from deixis.model.errors import DeixisError
from deixis.train.pacing import Plan
from deixis.train.recipe import StageRecipe


@dataclass(frozen=True)
class StagePlan(Plan):
    recipe: StageRecipe
    schedule: Schedule
    samples_by_task: dict[Task, int]  # from one visit to each record; tasks with no data are left out
    rates: dict[Part, float]  # the parts that train
    idle: list[Part]  # parts that the recipe would train, but that no sample reaches
    uses_language: bool
    uses_head: bool
    uses_regions: bool
    uses_masks: bool

    @classmethod
    def of(cls, recipe: StageRecipe, corpus: Corpus, model: ModelConfig, trained: set[Part], seed: int) -> "StagePlan":
        """`trained` are the parts that earlier stages trained."""
        counts = {task: np.minimum(available(corpus.train, task), quota) for task, quota in recipe.tasks.items()}
        by_task = {task: int(count.sum()) for task, count in counts.items() if count.any()}
        if not by_task:
            raise DeixisError(f"the data has nothing for its tasks ({', '.join(recipe.tasks)})")

        uses_regions = bool(REGION_TASKS & by_task.keys())
        answers_regions_with_phrases = "region_chat" in by_task and available(corpus.train, "region_links").any()
        has_phrases = bool(PHRASE_TASKS & by_task.keys() or answers_regions_with_phrases)
        wanted = {part: rate for part, rate in recipe.train.items() if rate}
        # A head that has a text encoder and the language model do without each other.
        uses_language = bool(recipe.loss.language or not model.text_encoder)
        teaches_head = not model.text_encoder or bool(wanted.keys() & {"head", "tower", "sam_decoder"})
        uses_head = has_phrases and model.style == "seg" and teaches_head
        draws_masks = "sam_decoder" in wanted or ("head" in wanted and model.head.seg_prompt)
        uses_masks = uses_head and draws_masks and recipe.masks_per_image > 0 and available(corpus.train, "masks").any()
        needed: dict[Part, bool] = {
            "tokens": has_phrases and uses_language,
            "head": uses_head,
            "sampler": uses_regions,
        }
        reached = needed | {"prompt_path": uses_regions, "sam_decoder": uses_masks}
        reached |= {"projector": uses_language, "llm": uses_language, "lora": uses_language}
        rates = {part: rate for part, rate in wanted.items() if reached.get(part, True)}
        if not rates:
            raise DeixisError("none of its samples reaches a part that it trains")
        needed["projector"] = model.tower is not None
        for part, is_needed in needed.items():
            if is_needed and part not in rates and part not in trained:
                raise DeixisError(
                    f"it needs the {part}, which is untrained and frozen; run the earlier stages or pass --init"
                )

        per_record = np.stack(list(counts.values())).sum(0)
        repeats = corpus.train.data.column("repeats").to_numpy()
        samples = recipe.samples or math.ceil(recipe.epochs * (per_record @ repeats))
        schedule = Schedule(per_record, recipe.batch, samples, seed, repeats)
        idle = [part for part in wanted if part not in rates]
        return cls(recipe, schedule, by_task, rates, idle, uses_language, uses_head, uses_regions, bool(uses_masks))
