"""Figures with bootstrap intervals. Images are resampled, not questions, since those of one image go together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

Marks = dict[str, Any]  # what one answer earned: numbers, or arrays that add up over answers
RESAMPLES = 1000


class Totals:
    """Sums of marks. Along their first axis come the images as they are, and then each resample."""

    def __init__(self, marks: Sequence[Marks], photographs: Sequence[str]) -> None:
        places = {name: place for place, name in enumerate(dict.fromkeys(photographs))}
        self.marks, self.images, count = marks, np.array([places[name] for name in photographs]), len(places)
        # RandomState's stream is frozen, so two runs on the same images have the same resamples and can be paired.
        rng = np.random.RandomState(0)
        draws = [np.bincount(rng.randint(count, size=count), minlength=count) for _ in range(RESAMPLES)]
        self.weights = np.array([np.ones(count), *draws])  # [1 + resamples, images]

    def having(self, key: str) -> list[int]:
        return [index for index, one in enumerate(self.marks) if key in one]

    def sum(self, key: str) -> np.ndarray:
        indices = self.having(key)
        return self.weighted(indices, np.array([self.marks[index][key] for index in indices], float))

    def count(self, key: str) -> np.ndarray:
        indices = self.having(key)
        return self.weighted(indices, np.ones(len(indices)))

    def weighted(self, indices: Sequence[int], values: np.ndarray) -> np.ndarray:
        """The sum of `values`, which belong to the marks at `indices`."""
        of_images = np.zeros((self.weights.shape[1], *values.shape[1:]))
        np.add.at(of_images, self.images[list(indices)], values)
        return self.weights @ of_images


@dataclass(frozen=True)
class Metric:
    meaning: str
    formula: Callable[[Totals], np.ndarray] | None = None  # without one, the mean of the mark of the metric's name
    over: str | None = None  # the mark that its cases have, if that is not its own name


def divide(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """0 where `bottom` is: a model that claims nothing has no precision."""
    return np.divide(top, bottom, out=np.zeros(np.broadcast(top, bottom).shape), where=bottom != 0)


def ratio(meaning: str, top: str, bottom: str) -> Metric:
    """One mark's sum over another's."""
    return Metric(meaning, partial(_ratio, top, bottom), bottom)


def f1(meaning: str, precision: Metric, recall: Metric) -> Metric:
    def formula(totals: Totals) -> np.ndarray:
        assert precision.formula and recall.formula
        first, second = precision.formula(totals), recall.formula(totals)
        return divide(2 * first * second, first + second)

    return Metric(meaning, formula, recall.over)


def _ratio(top: str, bottom: str, totals: Totals) -> np.ndarray:
    return divide(totals.sum(top), totals.sum(bottom))


@dataclass(frozen=True)
class Estimate:
    value: float
    count: int
    resampled: np.ndarray  # [resamples]; NaN where a resample has none of its cases


def estimate(metrics: Mapping[str, Metric], totals: Totals) -> dict[str, Estimate]:
    """A metric that no case counts towards is left out."""
    estimates = {}
    for name, metric in metrics.items():
        counts = totals.count(metric.over or name)
        if counts[0]:
            values = metric.formula(totals) if metric.formula else divide(totals.sum(name), counts)
            if np.isfinite(values[0]):
                estimates[name] = Estimate(float(values[0]), int(counts[0]), np.where(counts, values, np.nan)[1:])
    return estimates


def interval(resampled: np.ndarray) -> list[float]:
    """The middle 95%."""
    return np.nanpercentile(resampled, [2.5, 97.5]).tolist()
