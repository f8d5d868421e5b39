"""Holds out test rows by image content, so that no test image is ever trained on."""

import math
from collections.abc import Sequence

import numpy as np
import xxhash

from vlgraft.config.data import Holdout
from vlgraft.data.source import Source


def held_out_subjects(sources: Sequence[Source], holdout: Holdout, seed: int) -> np.ndarray:
    """The subjects of the test rows, if any can be spared. The rows' order does not matter."""
    # A record's subjects stand together, so each of them opens a record or is linked to the last.
    opens = np.concatenate([np.diff(source.subjects[0], prepend=-1) > 0 for source in sources])
    digests = np.concatenate([source.subjects[1] for source in sources])
    names, subjects = np.unique(digests, return_inverse=True)
    if not len(names):
        return names
    linked = np.flatnonzero(~opens)
    groups = _connected_groups(len(names), subjects[linked - 1], subjects[linked])
    leaders, sizes = np.unique(groups[subjects[opens]], return_counts=True)
    wanted = min(math.ceil(holdout.fraction * opens.sum()), holdout.max_rows)
    most = min(max(2 * wanted, sizes.min()), opens.sum() / 2)

    draws = [xxhash.xxh3_64_intdigest(name, seed) for name in names[leaders].tolist()]
    chosen, num_rows = [], 0
    for index in np.argsort(np.array(draws, np.uint64)):
        # An image with a great many rows, such as a logo, would swamp the score.
        if num_rows + sizes[index] <= most:
            chosen.append(leaders[index])
            num_rows += sizes[index]
            if num_rows >= wanted:
                break
    return names[np.isin(groups, chosen)]


def _connected_groups(num_subjects: int, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Maps each subject to the smallest one that rows with several images link it to."""
    parents = list(range(num_subjects))

    def root(subject: int) -> int:
        while parents[subject] != subject:
            parents[subject] = parents[parents[subject]]
            subject = parents[subject]
        return subject

    for pair in zip(firsts.tolist(), seconds.tolist(), strict=True):
        low, high = sorted(map(root, pair))
        parents[high] = low
    return np.array([root(subject) for subject in range(num_subjects)])
