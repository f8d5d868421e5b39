"""From each question's counts to a score and its bootstrap interval."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from vlgraft.evaluation.results import Score

NUM_RESAMPLES = 1000
RESAMPLES_AT_A_TIME = 50


def ratio(sums: np.ndarray) -> np.ndarray:
    """0 with nothing to divide by, as for the precision of a model that never says yes."""
    return np.divide(sums[..., 0], sums[..., 1], np.zeros(sums.shape[:-1]), where=sums[..., 1] > 0)


@dataclass(frozen=True)
class Summed:
    """A function of counts that add up over questions, so that resampling is one matrix product."""

    counts: Mapping[int, Sequence[float]]  # For each question that it applies to.
    value: Callable[[np.ndarray], np.ndarray] = ratio  # [..., counts] -> [...]

    def of(self, index: int) -> float | None:
        own = self.counts.get(index)
        return None if own is None else float(self.value(np.array(own, float)))

    def score(self, indices: Sequence[int], units: Sequence[Any]) -> Score | None:
        if not (own := [index for index in indices if index in self.counts]):
            return None
        value = self.value(np.sum([self.counts[index] for index in own], 0, float))
        return Score(float(value), len(own), interval(self.resampled(own, units)))

    def resampled(self, indices: Sequence[int], units: Sequence[Any]) -> np.ndarray:
        """Its value in each resample of whole units. Equal `indices` get the same resamples."""
        numbers: dict[Any, int] = {}
        owners = [numbers.setdefault(units[index], len(numbers)) for index in indices]
        if len(numbers) < 2:
            return np.zeros(0)
        counts = np.array([self.counts[index] for index in indices], float)
        sums = np.zeros((len(numbers), counts.shape[1]))
        np.add.at(sums, owners, counts)
        return self.value(np.concatenate([draws @ sums for draws in _draws(len(numbers))]))


@dataclass(frozen=True)
class Distinct:
    """Distinct items over all items. It has no interval, since a resample repeats its items."""

    items: Mapping[int, Sequence[Any]]

    def score(self, indices: Sequence[int], units: Sequence[Any]) -> Score | None:
        own = [self.items[index] for index in indices if index in self.items]
        pooled = [item for items in own for item in items]
        return Score(len(set(pooled)) / max(1, len(pooled)), len(own)) if own else None


Measure = Summed | Distinct


def mean_of(values: Mapping[int, float]) -> Summed:
    return Summed({index: (value, 1) for index, value in values.items()})


def interval(resampled: np.ndarray) -> tuple[float, float] | None:
    if not len(resampled):
        return None
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return low, high


def is_above(first: Summed, second: Summed, units: Sequence[Any]) -> bool:
    """Whether the interval of their difference, paired on the same resamples, lies above 0."""
    indices = list(first.counts)
    found = interval(first.resampled(indices, units) - second.resampled(indices, units))
    # Rows in other packs round differently, which must not pass for an effect.
    return found is not None and found[0] > 1e-4


@lru_cache(maxsize=4)
def _draws(num_units: int) -> list[np.ndarray]:
    """How often each resample takes each unit."""
    random, draws = np.random.default_rng(0), np.zeros((NUM_RESAMPLES, num_units), np.uint8)
    for own in draws:
        own[:] = np.bincount(random.integers(num_units, size=num_units), minlength=num_units)
    return np.split(draws, NUM_RESAMPLES // RESAMPLES_AT_A_TIME)
