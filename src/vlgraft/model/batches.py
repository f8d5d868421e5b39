"""Turns planned steps into this rank's packs and features, reading one step ahead."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from vlgraft.data.packs import Pack, PackShape, pack_rows
from vlgraft.data.rows import Row, read_rows
from vlgraft.model.features import Features, Fetched
from vlgraft.model.packed import Losses


class Batch(NamedTuple):
    rows: list[Row]  # The whole step, over all ranks.
    packs: list[tuple[Pack, Tensor]]  # This rank's share, each with its image features.
    targets_per_row: np.ndarray
    indices: np.ndarray = np.zeros(0, int)  # Of the rows in the dataset, if they are a step of it.
    seconds_waited: float = 0  # For its rows and images to be read.

    @property
    def num_targets(self) -> int:
        return int(self.targets_per_row.sum())


@dataclass(frozen=True)
class Loader:
    dataset: Dataset | None  # None if it is only handed rows.
    shape: PackShape
    store: Features
    rank: int = 0
    num_ranks: int = 1

    def batches(self, steps: Sequence[np.ndarray]) -> Generator[Batch, None, None]:
        with closing(self.batches_of(read_rows(self.dataset, step) for step in steps)) as batches:
            for batch, step in zip(batches, steps, strict=True):
                yield batch._replace(indices=step)

    def batches_of(self, steps: Iterator[list[Row]]) -> Generator[Batch, None, None]:
        def read() -> tuple[list[Row], list[Pack], Fetched] | None:
            return self._fetch(rows) if (rows := next(steps, None)) else None

        with ThreadPoolExecutor(1) as reader:
            upcoming, asked = reader.submit(read), time.perf_counter()
            while fetched := upcoming.result():
                upcoming, waited = reader.submit(read), time.perf_counter() - asked
                yield self._encode(*fetched)._replace(seconds_waited=waited)
                asked = time.perf_counter()

    def batch(self, rows: list[Row]) -> Batch:
        return self._encode(*self._fetch(rows))

    def _fetch(self, rows: list[Row]) -> tuple[list[Row], list[Pack], Fetched]:
        packs = pack_rows(rows, self.store.num_tokens, self.shape, self.rank, self.num_ranks)
        return rows, packs, self.store.fetch(image for pack in packs for image in pack.images)

    def _encode(self, rows: list[Row], packs: list[Pack], fetched: Fetched) -> Batch:
        features = self.store.features(fetched)
        shares = [(pack, self.store.stack(features, pack.images)) for pack in packs]
        return Batch(rows, shares, np.array([row.num_targets for row in rows]))


@torch.no_grad()
def summed_loss(model: Callable[..., Losses], batches: Iterable[Batch]) -> tuple[float, int]:
    """The loss of this rank's packs, and the number of targets on all ranks."""
    total, num_targets = 0.0, 0
    for batch in batches:
        total += sum(model(*each).rows.sum().item() for each in batch.packs)
        num_targets += batch.num_targets
    return total, num_targets
