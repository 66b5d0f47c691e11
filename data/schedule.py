"""Which samples make up each step. It depends on the seed alone, never on packing or the number of ranks."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Visit:
    """Samples `start` to `stop` of those that a record gives on one visit."""

    record: int
    number: int  # how many visits the record has had before
    start: int
    stop: int


class Schedule:
    """Epochs of shuffled visits form one stream of samples, cut every `batch`; a visit may straddle two steps."""

    def __init__(self, counts: np.ndarray, batch: int, samples: int, seed: int, repeats: np.ndarray | None = None):
        """For each record, `counts` is its samples a visit and `repeats` its visits an epoch, maybe a fraction."""
        self.counts, self.batch, self.samples, self.seed = counts, batch, samples, seed
        self.steps = -(-samples // batch)
        self._repeats = np.ones(len(counts)) if repeats is None else repeats
        self._phases = np.random.default_rng(seed).uniform(0, 0.999, len(counts))
        self._enter(0)

    def visits(self, step: int) -> list[Visit]:
        at, end = step * self.batch, min((step + 1) * self.batch, self.samples)
        visits = []
        while at < end:
            if not self._first <= at < self._first + self._length:
                self._enter(self._epoch_of(at))
            place = int(np.searchsorted(self._ends, at - self._first, side="right"))
            record = int(self._records[place])
            start = at - self._first - int(self._ends[place] - self.counts[record])
            stop = min(int(self.counts[record]), start + end - at)
            visits.append(Visit(record, int(self._numbers[place]), start, stop))
            at += stop - start
        return visits

    def shares(self, step: int, ranks: int, image_cost: float = 0) -> list[list[Visit]]:
        """Each rank's visits. The largest go first, each to the rank with least work. `image_cost` is in samples."""
        loads = [0.0] * ranks
        shares: list[list[Visit]] = [[] for _ in loads]
        for visit in sorted(self.visits(step), key=lambda visit: visit.start - visit.stop):
            lightest = loads.index(min(loads))
            loads[lightest] += image_cost + visit.stop - visit.start
            shares[lightest].append(visit)
        return shares

    def _visits_before(self, epoch: int) -> np.ndarray:
        # A record that repeats 0.5 times comes in every other epoch; its phase says which.
        return (epoch * self._repeats + self._phases).astype(np.int64)

    def _epoch_of(self, sample: int) -> int:
        epoch = int(sample / (self.counts @ self._repeats))
        while self.counts @ self._visits_before(epoch) > sample:
            epoch -= 1
        while self.counts @ self._visits_before(epoch + 1) <= sample:
            epoch += 1
        return epoch

    def _enter(self, epoch: int) -> None:
        before = self._visits_before(epoch)
        copies = self._visits_before(epoch + 1) - before
        records = np.repeat(np.arange(len(copies)), copies)
        numbers = np.arange(len(records)) + (before - copies.cumsum() + copies)[records]
        order = np.random.default_rng([self.seed, epoch]).permutation(len(records))
        self._records, self._numbers = records[order], numbers[order]
        self._ends = self.counts[self._records].cumsum()
        self._first, self._length = int(self.counts @ before), int(self.counts @ copies)
