"""The weight that an objective gave each row. The hardest rows are often the mislabelled ones."""

from pathlib import Path
from typing import Any

import numpy as np

from vlgraft.model.batches import Batch
from vlgraft.train.objectives import Outcome

STATE = "row_weights.npy"


class Ledger:
    def __init__(self, num_rows: int) -> None:
        self._table = np.zeros((3, num_rows))  # Times drawn, summed weights, latest loss.

    def add(self, _: object, batch: Batch, outcome: Outcome) -> dict[str, float]:
        times, weights, losses = self._table
        np.add.at(times, batch.indices, 1)
        np.add.at(weights, batch.indices, outcome.row_weights * len(batch.rows))
        losses[batch.indices] = outcome.row_losses
        return {
            "uniform_loss": np.average(outcome.row_losses, weights=batch.targets_per_row).item()
        }

    def save(self, folder: Path) -> None:
        np.save(folder / STATE, self._table)

    def load(self, folder: Path) -> None:
        self._table = np.load(folder / STATE)

    def write_csv(self, path: Path, dataset: Any) -> None:
        """Heaviest first. A weight of 1 is an equal share of its step."""
        times, weights, losses = self._table
        places = (dataset.data[name].to_numpy() for name in ("source", "source_row"))
        table = np.column_stack([*places, times, weights / times.clip(min=1), losses])[times > 0]
        table = table[np.lexsort((-table[:, 4], -table[:, 3]))]
        header = "source,row,times_drawn,mean_weight,last_loss"
        np.savetxt(path, table, "%d,%d,%d,%.4g,%.4g", header=header, comments="")
