"""Decides which rows make each optimizer step. Devices and pack lengths play no part."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from vlgraft.config.training import Budget, TrainSettings
from vlgraft.errors import UserError

GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def plan_dataset(dataset: Any, settings: TrainSettings, seed: int) -> list[np.ndarray]:
    """The row indices of every step."""
    rows = np.setdiff1d(np.arange(len(dataset)), validation_rows(dataset, settings, seed))
    if settings.subset < 1:
        count = math.ceil(settings.subset * len(rows))
        rows = np.sort(rows[_first_groups(linked_by_images(dataset)[rows], count, [seed, 1])])
    names = ("image_group", "num_tokens", "source", "weight")
    groups, num_tokens, sources, weights = (dataset.data[x].to_numpy()[rows] for x in names)
    # Numbered as they first appear, so that a source's groups are neighbours.
    _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
    groups = np.argsort(np.argsort(firsts))[groups]
    repeats = None
    if weights.any():
        shares = weights.astype(float) / np.bincount(sources)[sources]
        repeats = shares / shares.mean()
    return [rows[step] for step in plan_steps(groups, num_tokens, settings, seed, repeats)]


def validation_rows(dataset: Any, settings: TrainSettings, seed: int) -> np.ndarray:
    """At least as many as the settings ask for, with all the rows of each image among them."""
    if not settings.validation.rows:
        return np.zeros(0, int)
    rows = _first_groups(linked_by_images(dataset), settings.validation.rows, seed)
    if len(rows) > len(dataset) / 2:
        raise UserError(f"validation.rows would take over half of the {len(dataset):,} rows.")
    return rows


def _first_groups(groups: np.ndarray, count: int, seed: Any) -> np.ndarray:
    """The places of whole groups, in a seeded order, until there are `count` or more."""
    _, groups = np.unique(groups, return_inverse=True)
    turns = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
    order = np.argsort(turns, kind="stable")
    return order[turns[order] <= turns[order[:count][-1]]]


def linked_by_images(dataset: Any) -> np.ndarray:
    """A number for each row. Rows that share even one of their images have the same."""
    _, groups = np.unique(dataset.data["image_group"].to_numpy(), return_inverse=True)
    images = dataset.data["images"]
    if pc.max(pc.list_value_length(images)).as_py() < 2:
        return groups
    from scipy.sparse import coo_array, csgraph

    digests = pc.struct_field(pc.list_flatten(images), "digest").combine_chunks()
    owners = groups[pc.list_parent_indices(images).to_numpy()]
    nodes = len(groups) + digests.dictionary_encode().indices.to_numpy()
    links = coo_array((np.ones(len(nodes)), (owners, nodes)), shape=(nodes.max() + 1,) * 2)
    return csgraph.connected_components(links)[1][groups]


def plan_steps(
    image_groups: np.ndarray,
    num_tokens: np.ndarray,
    settings: TrainSettings,
    seed: int,
    repeats: np.ndarray | None = None,
) -> list[np.ndarray]:
    """The arrays have an entry for each row. `repeats` is how often it comes in an epoch."""
    budget = Budget.parse(settings.budget)
    steps_per_epoch = math.ceil(len(image_groups) / settings.batch_size)
    limit = budget.amount * steps_per_epoch if budget.unit == "epoch" else budget.amount
    steps, spent = [], 0
    for step in _endless_steps(image_groups, settings, seed, repeats):
        steps.append(step)
        spent += int(num_tokens[step].sum()) if budget.unit == "token" else 1
        if spent >= round(limit, 6):
            break
    return steps


def _endless_steps(
    image_groups: np.ndarray, settings: TrainSettings, seed: int, repeats: np.ndarray | None
) -> Iterator[np.ndarray]:
    rows, groups = np.arange(len(image_groups)), image_groups
    for epoch in itertools.count():
        if repeats is not None:
            rows, groups = _weighted_draw(image_groups, repeats, seed, epoch)
        if len(rows):
            random = np.random.default_rng([seed, epoch])
            order = rows[_epoch_order(groups, settings.rows_per_image, random)]
            for start in range(0, len(order), settings.batch_size):
                yield order[start : start + settings.batch_size]


def _weighted_draw(
    image_groups: np.ndarray, repeats: np.ndarray, seed: int, epoch: int
) -> tuple[np.ndarray, np.ndarray]:
    """An epoch's rows and their groups. No row comes again before its source has been through."""
    # Each row is due whenever its credit passes a whole number. Multiples of the golden ratio
    # spread the starting credits evenly over any run of groups.
    credit = (np.random.default_rng(seed).random() + image_groups * GOLDEN_RATIO) % 1
    counts = (np.floor(credit + repeats * (epoch + 1)) - np.floor(credit + repeats * epoch)).astype(
        int
    )
    rows = np.repeat(np.arange(len(counts)), counts)
    copies = np.arange(len(rows)) - np.searchsorted(rows, rows)
    # A copy is in another group than its original, or the two would share a step.
    return rows, image_groups[rows] + copies * (image_groups.max() + 1)


def _epoch_order(
    image_groups: np.ndarray, rows_per_image: int, random: np.random.Generator
) -> np.ndarray:
    """Every row once, in shuffled runs of up to `rows_per_image` rows about the same images."""
    rows = np.lexsort((random.random(len(image_groups)), image_groups))
    groups = image_groups[rows]
    place_in_group = np.arange(len(rows)) - np.searchsorted(groups, groups)
    runs = np.cumsum(place_in_group % rows_per_image == 0) - 1
    return rows[np.argsort(random.permutation(runs[-1] + 1)[runs], kind="stable")]
