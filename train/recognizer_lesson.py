"""What the recognizer learns from: each image's labels, and the names of some of its objects."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from deixis.data.feature_cache import FeatureCache
from deixis.data.image_loader import ImageLoader
from deixis.data.nouns import image_labels, object_labels
from deixis.data.pointing import point_at
from deixis.data.records import Record, single_objects, size_of
from deixis.model.attention import check_backend
from deixis.model.companions import RecognizerConfig
from deixis.model.errors import DeixisError
from deixis.model.label_rows import Labelled, LabelRow
from deixis.model.nets.recognizer import RecognizerNetwork
from deixis.train import ranks
from deixis.train.companion_engine import Lesson
from deixis.train.companion_recipes import RecognizerRecipe
from deixis.train.recipe import EngineSettings

_COUNTED_RECORDS, _MEASURED_RECORDS = 5000, 96
_UNSEEN_SHARE = 0.02  # of the prior, for tokens that no counted label has
_MIN_SPREAD = 0.1


class RecognizerLesson(Lesson):
    kind, material = "recognizer", "captions or named objects"
    network: RecognizerNetwork

    def __init__(
        self, config: RecognizerConfig, recipe: RecognizerRecipe, engine: EngineSettings, dtype: torch.dtype
    ) -> None:
        check_backend(engine.attention, ranks.device(), dtype)
        self.recipe, self.attention, self.weights = recipe, engine.attention, {"language": 1}
        self.network = network = RecognizerNetwork(config, dtype)
        self.encoder, self.owned = network.tower, [network.language, network.output, network.adapter]
        self.tokens_per_image = len(network.labels.opening) + 2 * recipe.labels_per_image
        self.stand_in = Labelled([network.labels.encode("thing")])
        network.decoder.compiles = engine.compile is True
        network.decoder.recompute(network.decoder.depth * (engine.checkpoint_activations is True), engine.zero == 3)

    @staticmethod
    def can_use(record: Record) -> bool:
        return bool(record["captions"] or single_objects(record))

    def sample(self, record: Record, rng: np.random.Generator) -> Labelled:
        codec, labels = self.network.labels, image_labels(record)
        whole = [codec.encode(labels[index]) for index in rng.permutation(len(labels))[: self.recipe.labels_per_image]]
        named = [
            (one, names) for at in single_objects(record) if (names := object_labels(one := record["objects"][at]))
        ]
        if not whole and not named:
            raise DeixisError("its captions and descriptions have no noun")
        # One object of each name comes before a second of any, or crowds of people would be most of the regions.
        shuffled = [named[index] for index in rng.permutation(len(named))]
        earlier = [sum(names == other for _, other in shuffled[:at]) for at, (_, names) in enumerate(shuffled)]
        regions = []
        for index in np.argsort(earlier, kind="stable")[: self.recipe.regions_per_image]:
            (one, names), size = shuffled[index], size_of(record)
            with suppress(DeixisError):  # jitter can leave nothing of a box at the image's edge
                cells = codec.cells(point_at(one, size, rng), size)
                regions.append((cells, codec.encode(names[rng.integers(len(names))])))
        return Labelled(whole, regions)

    def pack(self, samples: Sequence[Labelled]) -> LabelRow:
        return self.network.labels.pack(samples)

    def count(self, targets: LabelRow) -> tuple[int, int]:
        return int(targets.is_last.sum()), len(targets.ids)

    def losses(self, targets: LabelRow, features: Tensor, training: bool) -> dict[str, Tensor]:
        return {"language": self.network.loss(targets, features, self.attention)}

    def calibrate(self, loader: ImageLoader, cache: FeatureCache) -> None:
        """It starts out giving labels by their frequency, and reading standardised features. Learning those two
        would take most of a short run."""
        network, rng, adapter = self.network, np.random.default_rng(0), self.network.adapter
        counts, pooled = torch.zeros(2, network.vocabulary), dict[int, list[Tensor]]()
        usable = (record for record in loader.records if record["image"] and self.can_use(record))
        for number, record in enumerate(islice(usable, _COUNTED_RECORDS)):
            for label in image_labels(record):
                for place, token in enumerate(network.labels.encode(label)):
                    counts[min(place, 1), token] += 1
            if number < _MEASURED_RECORDS:
                with suppress(DeixisError):  # training will count and name the record
                    row = self.pack([self.sample(record, rng)])
                    queries = network.pool(row, cache.encode(self.encoder, [loader.input(record)], network.device))
                    for is_region, query in zip(row.query_is_region.tolist(), queries.float(), strict=True):
                        pooled.setdefault(is_region, []).append(query)
        shares = counts / counts.sum(1, keepdim=True).clamp_min(1) + _UNSEEN_SHARE / network.vocabulary
        adapter.prior.weight.copy_(shares.log() - shares.log().mean())
        for is_region, some in pooled.items():
            spread, centre = torch.std_mean(torch.stack(some), 0, correction=0)
            adapter.centre.weight[is_region] = centre
            adapter.spread.weight[is_region] = spread.clamp_min(_MIN_SPREAD).log()
