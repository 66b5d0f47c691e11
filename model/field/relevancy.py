"""From a query and the regions' embeddings to how well each region fits."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from pydantic import PositiveFloat
from torch import Tensor

from deixis.model.config import Settings
from deixis.model.field.calibration_texts import CAPTIONS_AND_QUERIES

# A query says something about a region only if it is closer to it than all of these are, as in LERF.
CANONICAL = ("object", "things", "stuff", "texture")
MIN_RELEVANCY = 0.6
_RUNNER_UP_LOGITS = 1.5  # a region this much less similar than the best one is a different thing
_LOGITS_APART = 4  # between a query's own caption and an unrelated one, on average


class Embedder(Protocol):
    source: str

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [texts, width]."""


class Calibration(Settings):
    """Relevancy is sigmoid(sharpness * (similarity - highest canonical similarity - offset)). The default is LERF's."""

    sharpness: PositiveFloat = 10
    offset: float = 0


class Channel:
    """One kind of embedding of all regions, [regions, width], and the model that puts text beside them."""

    def __init__(self, embeddings: Tensor, embedder: Embedder, calibration: Calibration) -> None:
        self.embeddings, self.embedder, self.calibration = embeddings, embedder, calibration
        self._baseline = (embeddings @ embedder(CANONICAL).T).amax(1) + calibration.offset

    def logits(self, text: str) -> Tensor:
        """[2, regions]: of relevancy, and of plain similarity."""
        similarity = self.embeddings @ self.embedder([text])[0]
        return self.calibration.sharpness * torch.stack([similarity - self._baseline, similarity])


def score(channels: Sequence[Channel], text: str) -> tuple[Tensor, Tensor]:
    """For each region, its relevancy from 0 to 1, and whether it matches. Channels are fused by their mean logit."""
    logits, closeness = torch.stack([channel.logits(text) for channel in channels]).mean(0)
    relevancy = logits.sigmoid()
    return relevancy, (relevancy >= MIN_RELEVANCY) & (closeness >= closeness.max() - _RUNNER_UP_LOGITS)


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
    return Calibration(sharpness=sharpness, offset=threshold - math.log(1 / (1 / MIN_RELEVANCY - 1)) / sharpness)
