"""What the captioner learns from: each image's captions, word by word."""

import re
from collections import Counter
from collections.abc import Sequence

import datasets
import numpy as np
import torch
from torch import Tensor

from deixis.data.feature_cache import FeatureCache
from deixis.data.image_loader import ImageLoader
from deixis.data.records import Record, clean
from deixis.model.captioner import MAX_WORDS
from deixis.model.companions import CaptionerConfig
from deixis.model.errors import DeixisError
from deixis.model.nets.captioner import EDGE, FIRST_WORD, UNKNOWN, CaptionerNetwork
from deixis.train.caption_losses import PADDING, caption_losses
from deixis.train.companion_engine import Lesson
from deixis.train.companion_recipes import CaptionerRecipe
from deixis.train.recipe import EngineSettings

_MAX_VOCABULARY = 50_000


def split_words(caption: str) -> list[str]:
    return re.findall(r"\w+(?:[-']\w+)*", clean(caption).lower())[:MAX_WORDS]


def count_words(records: datasets.Dataset) -> Counter[str]:
    captions = (text for some in records.data.column("captions").to_pylist() for text in some)
    return Counter(word for text in captions for word in split_words(text))


def choose_words(records: datasets.Dataset, min_count: int) -> list[str]:
    words = [word for word, count in count_words(records).most_common(_MAX_VOCABULARY) if count >= min_count]
    if not words:
        raise DeixisError(f"no word of the captions comes {min_count} times (captioner.min_word_count)")
    return sorted(words)


class CaptionerLesson(Lesson):
    kind, material = "captioner", "captions"
    network: CaptionerNetwork

    def __init__(self, config: CaptionerConfig, recipe: CaptionerRecipe, _: EngineSettings, dtype: torch.dtype) -> None:
        self.recipe, self.network = recipe, CaptionerNetwork(config, dtype)
        self.encoder, self.owned = self.network.encoder, [self.network.decoder]
        self.tokens_per_image, self.stand_in = recipe.captions_per_image * MAX_WORDS, [[EDGE]]
        self._ids = {word: index for index, word in enumerate(config.words, start=FIRST_WORD)}
        # With hard attention, half the weight goes to the soft pass, as the paper takes that half the time.
        share = 0.5 if config.attention == "hard" else 1
        self.weights = {"language": share, "coverage": recipe.coverage, "hard": share}
        self.weights |= {"reinforce": share * recipe.reinforce, "spread": -share * recipe.entropy}

    @staticmethod
    def can_use(record: Record) -> bool:
        return any(map(split_words, record["captions"]))

    def sample(self, record: Record, rng: np.random.Generator) -> list[list[int]]:
        captions = [words for text in record["captions"] if (words := split_words(text))]
        chosen = rng.permutation(len(captions))[: self.recipe.captions_per_image]
        return [[*(self._ids.get(word, UNKNOWN) for word in captions[index]), EDGE] for index in chosen]

    def pack(self, samples: Sequence[list[list[int]]]) -> Tensor:
        """[images, captions, steps]."""
        shape = len(samples), max(map(len, samples)), max(len(ids) for sample in samples for ids in sample)
        words = np.full(shape, PADDING)
        for image, sample in enumerate(samples):
            for caption, ids in enumerate(sample):
                words[image, caption, : len(ids)] = ids
        return torch.from_numpy(words)

    def count(self, targets: Tensor) -> tuple[int, int]:
        return int((targets != PADDING).sum()), targets.numel()

    def losses(self, targets: Tensor, features: Tensor, training: bool) -> dict[str, Tensor]:
        words, recipe = targets.to(features.device), self.recipe
        return caption_losses(self.network.decoder, features, words, recipe.dropout * training, recipe.entropy)

    def calibrate(self, loader: ImageLoader, cache: FeatureCache) -> None:
        """It starts out giving words by their frequency."""
        counts, captions = count_words(loader.records), sum(map(len, loader.records["captions"]))
        known = [counts[word] for word in self._ids]
        logits = torch.tensor([captions, counts.total() - sum(known), *known]).log1p()
        self.network.decoder.output.bias.copy_(logits - logits.mean())
