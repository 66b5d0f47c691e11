"""Which samples make up each step. It depends on the seed alone, never on packing or the number of ranks."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Visit:
    """Samples `start` to `stop` of those that a record gives in an epoch."""

    record: int
    epoch: int
    start: int
    stop: int


class Schedule:
    """Epochs of shuffled records form one stream of samples, cut every `batch`; a record may straddle two steps."""

    def __init__(self, counts: np.ndarray, batch: int, samples: int, seed: int) -> None:
        """`counts` [records] is how many samples each gives an epoch."""
        self.counts, self.batch, self.samples, self.seed = counts, batch, samples, seed
        self.steps = -(-samples // batch)
        self._per_epoch = int(counts.sum())
        self._shuffle(0)

    def visits(self, step: int) -> list[Visit]:
        at, end = step * self.batch, min((step + 1) * self.batch, self.samples)
        visits = []
        while at < end:
            epoch, offset = divmod(at, self._per_epoch)
            if epoch != self._epoch:
                self._shuffle(epoch)
            place = int(np.searchsorted(self._ends, offset, side="right"))
            record = int(self._order[place])
            start = offset - int(self._ends[place] - self.counts[record])
            stop = min(int(self.counts[record]), start + end - at)
            visits.append(Visit(record, epoch, start, stop))
            at += stop - start
        return visits

    def share(self, step: int, rank: int, ranks: int) -> list[Visit]:
        """One rank's visits. The largest go first, each to the rank with the fewest samples."""
        loads, mine = [0] * ranks, []
        for visit in sorted(self.visits(step), key=lambda visit: visit.start - visit.stop):
            lightest = loads.index(min(loads))
            loads[lightest] += visit.stop - visit.start
            if lightest == rank:
                mine.append(visit)
        return mine

    def _shuffle(self, epoch: int) -> None:
        self._epoch = epoch
        self._order = np.random.default_rng([self.seed, epoch]).permutation(len(self.counts))
        self._ends = self.counts[self._order].cumsum()
