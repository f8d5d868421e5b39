"""Decides which rows make each optimizer step. Devices and pack lengths play no part."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from vlgraft.config.schema import Budget, TrainSettings


def plan_steps(
    image_groups: np.ndarray, num_tokens: np.ndarray, settings: TrainSettings, seed: int
) -> list[np.ndarray]:
    """The row indices of every step. Both arrays have one entry for each row."""
    budget = Budget.parse(settings.budget)
    steps_per_epoch = math.ceil(len(image_groups) / settings.batch_size)
    limit = budget.amount * steps_per_epoch if budget.unit == "epoch" else budget.amount
    steps, spent = [], 0
    for step in _endless_steps(image_groups, settings, seed):
        steps.append(step)
        spent += int(num_tokens[step].sum()) if budget.unit == "token" else 1
        if spent >= round(limit, 6):
            break
    return steps


def _endless_steps(
    image_groups: np.ndarray, settings: TrainSettings, seed: int
) -> Iterator[np.ndarray]:
    for epoch in itertools.count():
        random = np.random.default_rng([seed, epoch])
        order = _epoch_order(image_groups, settings.rows_per_image, random)
        for start in range(0, len(order), settings.batch_size):
            yield order[start : start + settings.batch_size]


def _epoch_order(
    image_groups: np.ndarray, rows_per_image: int, random: np.random.Generator
) -> np.ndarray:
    """Every row once, in shuffled runs of up to `rows_per_image` rows about the same images."""
    rows = np.lexsort((random.random(len(image_groups)), image_groups))
    groups = image_groups[rows]
    place_in_group = np.arange(len(rows)) - np.searchsorted(groups, groups)
    runs = np.cumsum(place_in_group % rows_per_image == 0) - 1
    return rows[np.argsort(random.permutation(runs[-1] + 1)[runs], kind="stable")]
