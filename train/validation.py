"""Validation during training: the language loss, and predictions made as a user would make them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image

from deixis.data.corpus import Corpus, available
from deixis.data.schedule import Schedule
from deixis.eval.scoring import Score, score_record, summarise
from deixis.model.grounded import GroundedModel
from deixis.train import ranks
from deixis.train.engine import Engine

_PICTURED_IMAGES = 8
_RANKED_BY = ("box_iou", "box_precision", "mask_iou", "named")


@dataclass(frozen=True)
class Validation:
    scores: dict[str, Score]
    pictures: dict[str, Image.Image]

    def merit(self) -> float:
        """What `keep: best` compares: the sum of the grounding and naming scores, or else minus the language loss."""
        if not self.scores.keys() & set(_RANKED_BY):
            return -self.scores["language_loss"]["value"] if "language_loss" in self.scores else 0
        return sum(self.scores[name]["value"] for name in _RANKED_BY if name in self.scores)


def validate(engine: Engine, corpus: Corpus) -> Validation:
    engine.set_training(False)
    with torch.no_grad():
        loss = _language_loss(engine, corpus)
    model = GroundedModel(engine.network, engine.settings.attention)
    # ZeRO-3 gathers weights in every call, so there all ranks must make the same calls.
    shared = engine.settings.zero < 3
    results = {}
    for index in range(len(corpus.validation))[slice(ranks.rank(), None, ranks.count()) if shared else slice(None)]:
        results[index] = score_record(model, corpus.validation[index])
        if index >= _PICTURED_IMAGES:
            results[index].pictures.clear()
    engine.set_training(True)
    results = dict(sorted({index: one for some in ranks.gather(results) for index, one in some.items()}.items()))
    pictures = {f"{index}-{name}": picture for index, one in results.items() for name, picture in one.pictures.items()}
    return Validation(summarise(results.values()) | loss, pictures)


def _language_loss(engine: Engine, corpus: Corpus) -> dict[str, Score]:
    """Over one epoch of the stage's own tasks."""
    plan = engine.plan
    quotas = engine.loader.sampling.quotas
    counts = np.sum([np.minimum(available(corpus.validation, task), quota) for task, quota in quotas.items()], axis=0)
    if not (counts.any() and plan.uses_language):
        return {}
    schedule = Schedule(counts, plan.recipe.batch, int(counts.sum()), seed=0)
    sampling = replace(engine.loader.sampling, masks=0, flips=False)
    loader = replace(engine.loader, records=corpus.validation, schedule=schedule, sampling=sampling)
    steps = [engine.measure(step.batches) for step in loader.steps(0, workers=0)]
    labels = sum(step["labels"] for step in steps)
    if not labels:  # all were too long
        return {}
    return {
        "language_loss": Score(
            value=sum(step["language"] * step["labels"] for step in steps) / labels, count=int(labels)
        )
    }
