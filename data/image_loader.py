"""Steps for the recognizer and the captioner, where a sample is one visit to an image."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import datasets
import numpy as np
from torch.utils.data import Dataset

from deixis.data.feature_cache import EncoderFeed, EncoderInput
from deixis.data.images import open_record_image
from deixis.data.loader import Fault, Step, StepLoader
from deixis.data.records import Record
from deixis.data.schedule import Schedule
from deixis.model.errors import DeixisError
from deixis.model.image import hash_image

_HELD_BYTES = 5e8  # of cached features that stay in memory, in each process


@dataclass(frozen=True)
class ImageBatch:
    """One forward pass."""

    targets: Any  # what `pack` made
    inputs: list[EncoderInput]  # for each image
    origins: list[str]  # empty for a stand-in, which has no weight
    seed: int = 0  # for dropout and sampling

    def pinned(self) -> "ImageBatch":
        return replace(self, inputs=[one.pinned() for one in self.inputs])


@dataclass(frozen=True)
class ImageLoader(Dataset[Step]):
    records: datasets.Dataset
    schedule: Schedule
    feed: EncoderFeed
    sample: Callable[[Record, np.random.Generator], Any]
    pack: Callable[[Sequence[Any]], Any]
    images_per_pass: int
    stand_in: ImageBatch
    rank: int = 0
    ranks: int = 1
    # Decoding a photograph only to find its key would take as long as a small model's step.
    _held: dict[str | None, EncoderInput] = field(default_factory=dict)

    def steps(self, start: int, workers: int) -> Generator[Step, None, None]:
        return StepLoader.steps(self, start, workers)  # type: ignore[arg-type]

    def __getitem__(self, step: int) -> Step:
        loaded, faults, seed = [], [], self.schedule.seed
        for visit in self.schedule.shares(step, self.ranks)[self.rank]:
            record: Record = self.records[visit.record]
            try:
                sample = self.sample(record, np.random.default_rng([seed, visit.record, visit.number]))
                loaded.append((sample, self.input(record), record["origin"]))
            except DeixisError as error:
                faults.append(Fault(f"{record['origin']}: {error}", 1))
        batches: list[Any] = []
        for start in range(0, len(loaded), self.images_per_pass):
            samples, inputs, origins = map(list, zip(*loaded[start : start + self.images_per_pass], strict=True))
            drawn = int(np.random.default_rng([seed, step, self.rank, start]).integers(2**31))
            batches.append(ImageBatch(self.pack(samples), inputs, origins, drawn))
        return Step(batches, faults)

    def input(self, record: Record) -> EncoderInput:
        if held := self._held.get(record["image"]):
            return held
        image = open_record_image(record)
        assert image
        loaded = self.feed.load(image, hash_image(image))
        if loaded.features is not None and len(self._held) * self.feed.bytes_each < _HELD_BYTES:
            self._held[record["image"]] = EncoderInput(features=loaded.features.clone())  # apart from its file
        return loaded

    def cache_bytes(self) -> int:
        images = min(int(np.count_nonzero(self.schedule.counts)), self.schedule.samples)
        return images * self.feed.bytes_each if self.feed.folder else 0

    def empty_batch(self) -> ImageBatch:
        """For a rank that has fewer passes than the others."""
        return self.stand_in
