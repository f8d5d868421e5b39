"""Turns planned steps into this rank's packs and features, reading one step ahead."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from datasets import Dataset
from torch import Tensor

from vlgraft.data.packs import Pack, PackShape, PrefixTree
from vlgraft.data.rows import Row, read_rows
from vlgraft.model.features import Features, Fetched


class Batch(NamedTuple):
    rows: list[Row]  # The whole step, over all ranks.
    packs: list[tuple[Pack, Tensor]]  # This rank's share, each with its image features.


def load_batches(
    dataset: Dataset,
    steps: Sequence[np.ndarray],
    shape: PackShape,
    store: Features,
    rank: int = 0,
    num_ranks: int = 1,
) -> Iterator[Batch]:
    def read(step: np.ndarray) -> tuple[list[Row], list[Pack], Fetched]:
        rows = read_rows(dataset, step)
        packs = PrefixTree(rows, store.num_tokens).packs(shape, rank, num_ranks)
        return rows, packs, store.fetch(image for pack in packs for image in pack.images)

    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(read, steps[0])
        for index in range(1, len(steps) + 1):
            rows, packs, fetched = upcoming.result()
            if index < len(steps):
                upcoming = reader.submit(read, steps[index])
            features = store.features(fetched)
            yield Batch(rows, [(pack, store.stack(features, pack.images)) for pack in packs])
