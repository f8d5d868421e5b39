"""Turns planned steps into this rank's packs and features, reading one step ahead."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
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
) -> Generator[Batch, None, None]:
    def read(step: np.ndarray) -> tuple[list[Row], list[Pack], Fetched]:
        rows = read_rows(dataset, step)
        packs = PrefixTree(rows, store.num_tokens).packs(shape, rank, num_ranks)
        return rows, packs, store.fetch(image for pack in packs for image in pack.images)

    if not len(steps):
        return
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(read, steps[0])
        for index in range(1, len(steps) + 1):
            rows, packs, fetched = upcoming.result()
            if index < len(steps):
                upcoming = reader.submit(read, steps[index])
            features = store.features(fetched)
            yield Batch(rows, [(pack, store.stack(features, pack.images)) for pack in packs])


@torch.no_grad()
def summed_loss(model: Callable[..., Tensor], batches: Iterable[Batch]) -> tuple[float, int]:
    """The loss of this rank's packs, and the number of targets on all ranks."""
    total, num_targets = 0.0, 0
    for batch in batches:
        total += sum(model(pack, features).sum().item() for pack, features in batch.packs)
        num_targets += sum(row.num_targets for row in batch.rows)
    return total, num_targets
