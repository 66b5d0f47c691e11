"""One rank's share of each step, as packed rows ready for the network."""

import math
import signal
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import datasets
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from deixis.data.feature_cache import EncoderFeed, EncoderInput
from deixis.data.images import open_record_image
from deixis.data.records import Record
from deixis.data.schedule import Schedule, Visit
from deixis.data.tasks import SampleMaker, Sampling
from deixis.model.codec import Codec, Tokens
from deixis.model.config import SamplerSettings
from deixis.model.errors import DeixisError
from deixis.model.image import hash_image
from deixis.model.row import Group, Row, pack

_TOKENS_A_SAMPLE = 30  # of a typical question with its answer; the true number is known only once a rank has read it


@dataclass(frozen=True)
class Batch:
    """One forward pass."""

    row: Row
    inputs: dict[str, dict[int, EncoderInput]]  # by encoder, then by image; only where that encoder is needed
    origins: list[str]

    def pinned(self) -> "Batch":
        inputs = {name: {image: one.pinned() for image, one in some.items()} for name, some in self.inputs.items()}
        return replace(self, inputs=inputs)


class Fault(NamedTuple):
    cause: str  # with its record
    samples: int  # how many it cost; none if a conversation only lost its last turns


@dataclass(frozen=True)
class Step:
    batches: list[Batch]
    faults: list[Fault]

    def pin_memory(self) -> "Step":
        """torch's data loader calls this."""
        return replace(self, batches=[batch.pinned() for batch in self.batches])


@dataclass(frozen=True)
class _Loaded:
    group: Group
    inputs: dict[str, EncoderInput]
    origin: str


@dataclass(frozen=True)
class StepLoader(Dataset[Step]):
    records: datasets.Dataset
    schedule: Schedule
    sampling: Sampling
    codec: Codec
    sampler: SamplerSettings
    feeds: Mapping[str, EncoderFeed]  # the encoders that this stage uses
    row_tokens: int
    rank: int = 0
    ranks: int = 1

    def steps(self, start: int, workers: int) -> Generator[Step, None, None]:
        """Close it when done: its workers ignore signals, so that a rank can finish its step and save."""
        yield from DataLoader(
            self,
            None,
            sampler=range(start, self.schedule.steps),
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=torch.cuda.is_available(),
            worker_init_fn=_ignore_signals,
        )

    def __getitem__(self, step: int) -> Step:
        loaded: list[_Loaded] = []
        faults: list[Fault] = []
        for visit in self.schedule.shares(step, self.ranks, self.codec.image_tokens / _TOKENS_A_SAMPLE)[self.rank]:
            record: Record = self.records[visit.record]
            try:
                loaded += list(self._load(record, visit, faults))
            except DeixisError as error:
                faults.append(Fault(f"{record['origin']}: {error}", visit.stop - visit.start))
        return Step([self._batch(row) for row in _fill_rows(loaded, self.row_tokens)], faults)

    def cache_bytes(self) -> int:
        """The most that the feature cache could be asked to hold."""
        counts = self.schedule.counts
        visits = self.schedule.samples / counts[counts > 0].mean()
        pictures = min(int(np.count_nonzero(counts)) * (1 + self.sampling.flips), math.ceil(visits))
        return pictures * sum(feed.bytes_each for feed in self.feeds.values() if feed.folder)

    def empty_batch(self) -> Batch:
        """For a rank that has fewer rows than the others: it adds nothing to the loss."""
        return self._batch([_Loaded(Group(None, [Tokens([self.codec.stop], [False], [], [])], 0), {}, "")])

    def _load(self, record: Record, visit: Visit, faults: list[Fault]) -> Iterator[_Loaded]:
        image = open_record_image(record)
        maker = SampleMaker(record, self.sampling, (self.schedule.seed, visit.record), visit.number)
        samples = maker.make()[visit.start : visit.stop]
        for view in dict.fromkeys(sample.view for sample in samples):
            picture = view.apply(image) if image else None
            size, tokens = picture.size if picture else None, []
            for conversation in (sample.conversation for sample in samples if sample.view == view):
                try:
                    tokens.append(self.codec.encode(conversation, size, finished=True))
                except DeixisError as error:
                    faults.append(Fault(f"{record['origin']}: {error}", 1))
                    continue
                if lost := tokens[-1].lost_turns:
                    faults.append(Fault(f"{record['origin']}: a conversation lost its last {lost} turns to fit", 0))
            if tokens:
                inputs = self._inputs(picture, tokens, view.recurs) if picture else {}
                yield _Loaded(Group.of(size, tokens, self.codec), inputs, record["origin"])

    def _inputs(self, image: Image.Image, tokens: list[Tokens], recurs: bool) -> dict[str, EncoderInput]:
        regions = [region for one in tokens for region in one.regions]
        mentions = [mention for one in tokens for mention in one.mentions]
        has_masks = any(target.mask is not None for mention in mentions for target in mention.targets or ())
        needed = {"tower": True, "second": regions or mentions, "sam": has_masks or any(r.snap for r in regions)}
        key = hash_image(image) if recurs else None
        return {name: feed.load(image, key) for name, feed in self.feeds.items() if needed[name]}

    def _batch(self, loaded: list[_Loaded]) -> Batch:
        images = [one.inputs for one in loaded if one.group.size]
        inputs = {name: {i: image[name] for i, image in enumerate(images) if name in image} for name in self.feeds}
        return Batch(
            pack([one.group for one in loaded], self.codec, self.sampler), inputs, [one.origin for one in loaded]
        )


def _fill_rows(loaded: list[_Loaded], limit: int) -> list[list[_Loaded]]:
    """About equally long, since a short last row would leave a GPU waiting. Only a lone group may pass `limit`."""
    rows: list[list[_Loaded]] = [
        [] for _ in range(min(len(loaded), -(-sum(len(one.group) for one in loaded) // limit)))
    ]
    lengths = [0] * len(rows)
    for one in sorted(loaded, key=lambda one: -len(one.group)):
        if 0 < min(lengths) > limit - len(one.group):
            rows.append([])
            lengths.append(0)
        shortest = lengths.index(min(lengths))
        rows[shortest].append(one)
        lengths[shortest] += len(one.group)
    return rows


def _unchanged(step: object) -> object:
    return step


def _ignore_signals(_worker: int) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
