"""From a query and the regions' embeddings to how well each region fits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol, Self

import torch
from pydantic import PositiveFloat
from torch import Tensor

from deixis.model.config import Settings
from deixis.model.errors import DeixisError
from deixis.model.field.calibration_texts import CAPTIONS_AND_QUERIES

# A query says something about a region only if it is closer to it than all of these are, as in LERF.
CANONICAL = ("object", "things", "stuff", "texture")
MIN_RELEVANCY = 0.6
_RUNNER_UP_LOGITS = 1.5  # a region this much less similar than the best one is a different thing
_FOCUS = 0.5  # how fast the heat falls with each logit below the best region, so that the peak is on that one
_SURE_VIEWS, _LOGITS_A_VIEW = 3, 0.5  # a region that fewer views have a mask of may be no thing, and loses logits
_LOGITS_APART = 4  # between a query's own caption and an unrelated one, on average


class Embedder(Protocol):
    source: str

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [texts, width]."""


class Calibration(Settings):
    """Relevancy is sigmoid(sharpness * (similarity - highest canonical similarity - offset)). The default is LERF's."""

    sharpness: PositiveFloat = 10
    offset: float = 0
    canonical: bool = True  # without it, no canonical similarity is taken off

    @classmethod
    def at(cls, threshold: float, sharpness: float, canonical: bool = True) -> Self:
        """The one under which a region matches from `threshold` on."""
        offset = threshold - math.log(MIN_RELEVANCY / (1 - MIN_RELEVANCY)) / sharpness
        return cls(sharpness=sharpness, offset=offset, canonical=canonical)


class Channel:
    """One kind of embedding of all regions, [regions, width], and the model that puts text beside them."""

    def __init__(self, embeddings: Tensor, embedder: Embedder, calibration: Calibration) -> None:
        self.embeddings, self.embedder, self.calibration = embeddings, embedder, calibration
        phrases = embedder(CANONICAL if calibration.canonical else CANONICAL[:1])
        if phrases.shape[1] != embeddings.shape[1]:
            raise DeixisError(
                f"the field's embeddings have {embeddings.shape[1]} values, but {embedder.source} gives "
                f"{phrases.shape[1]}; name the model that made them, or build the field again"
            )
        self._baseline = (embeddings @ phrases.T).amax(1) * calibration.canonical + calibration.offset
        self._embed = lru_cache(1)(lambda text: embedder([text])[0])  # a query is usually listed and then drawn

    def logits(self, text: str) -> Tensor:
        """[2, regions]: of relevancy, and of closeness, which has one baseline for all regions."""
        similarity = self.embeddings @ self._embed(text)
        baselines = torch.stack([self._baseline, self._baseline.mean().expand_as(similarity)])
        return self.calibration.sharpness * (similarity - baselines)


@dataclass(frozen=True)
class Scores:
    """Each is [regions]."""

    relevancy: Tensor  # from 0 to 1
    heat: Tensor  # the same, but lower for all that are not the closest
    matched: Tensor

    @classmethod
    def of(cls, logits: Tensor, sightings: Tensor | None) -> Self:
        """`logits` are a channel's. Fields of releases 0.1 and 0.2 have no `sightings`, and score as they did."""
        if sightings is not None:
            logits = logits - _LOGITS_A_VIEW * (sightings.max().clamp_max(_SURE_VIEWS) - sightings).clamp_min(0)
        relevancy, behind = logits[0].sigmoid(), logits[1].max() - logits[1]
        heat = relevancy if sightings is None else relevancy * (-_FOCUS * behind).exp()
        return cls(relevancy, heat, (relevancy >= MIN_RELEVANCY) & (behind <= _RUNNER_UP_LOGITS))


def calibrate(embedder: Embedder) -> Calibration:
    """Fit an embedder's scale on fixed everyday captions, so that MIN_RELEVANCY parts present things from absent ones.

    A query is present if its own caption is in the scene, and absent if only all the others are.
    """
    captions, names, descriptions = map(embedder, zip(*CAPTIONS_AND_QUERIES, strict=True))
    margins = torch.stack([names, descriptions]) @ captions.T - (captions @ embedder(CANONICAL).T).amax(1)
    present = margins.diagonal(dim1=1, dim2=2)
    absent = margins.masked_fill(torch.eye(len(captions), dtype=torch.bool), -math.inf).amax(2)
    # The point that is as many deviations from one mean as from the other.
    spreads = present.std() + 1e-9, absent.std() + 1e-9
    threshold = float((present.mean() * spreads[1] + absent.mean() * spreads[0]) / sum(spreads))
    sharpness = _LOGITS_APART / max(float(present.mean() - margins.mean()), float(margins.std()), 1e-6)
    return Calibration.at(threshold, sharpness)
