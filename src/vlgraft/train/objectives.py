"""How the losses of a step's rows become one number, and its gradient.

The pool is the whole step, however its rows are spread over packs and ranks.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlgraft.config.training import TrainSettings
from vlgraft.model.batches import Batch, Loader
from vlgraft.model.packed import Losses
from vlgraft.train.learner import Learner
from vlgraft.train.ranks import summed


class Outcome(NamedTuple):
    loss: float
    row_losses: np.ndarray  # Each row's mean over its targets.
    row_weights: np.ndarray  # They add up to 1.


def uniform(learner: Learner, batch: Batch, *_: object) -> Outcome:
    """The mean over all targets."""
    return _descend(learner, batch, batch.targets_per_row / batch.num_targets)


def rank(learner: Learner, batch: Batch, settings: TrainSettings, loader: Loader) -> Outcome:
    """Scores every row with no gradient, and then trains on the chosen ones alone."""
    with torch.no_grad():
        sums = [learner.forward(batch, number).rows for number in range(len(batch.packs))]
    losses, pool = _row_means(batch, sums), len(batch.rows)
    # An epoch's last step may be too short to have such a portion. Its place in the order stands.
    nearest = settings.rank.places(settings.batch_size)[0] * pool // settings.batch_size
    chosen = np.argsort(-losses, kind="stable")[list(settings.rank.places(pool)) or [nearest]]
    weights = np.bincount(chosen, minlength=pool) / len(chosen)
    trained = _descend(learner, loader.batch([batch.rows[x] for x in chosen]), weights[chosen])
    return Outcome(trained.loss, losses, weights)


def dro(learner: Learner, batch: Batch, settings: TrainSettings, *_: object) -> Outcome:
    """The weights need every loss first. Only one pack keeps its graph until they are known."""
    with torch.no_grad():
        sums = [learner.forward(batch, number).rows for number in range(1, len(batch.packs))]
    first = learner.forward(batch, 0)
    losses = _row_means(batch, [first.rows.detach(), *sums])
    weights = torch.from_numpy(losses / settings.dro.kl_reg).softmax(0).numpy()
    return _descend(learner, batch, weights, first)


OBJECTIVES: dict[str, Callable[[Learner, Batch, TrainSettings, Loader], Outcome]] = {
    "uniform": uniform,
    "rank": rank,
    "dro": dro,
}


def _descend(
    learner: Learner, batch: Batch, weights: np.ndarray, first: Losses | None = None
) -> Outcome:
    """Leaves the gradient of the rows' weighted mean losses. `first` is pack 0, if that has run."""
    per_target = torch.from_numpy(weights / batch.targets_per_row).float().to(learner.engine.device)
    total = torch.zeros(1 + len(weights), device=per_target.device)
    for number in range(len(batch.packs)):
        losses = first if first and not number else learner.forward(batch, number)
        share = (losses.rows * per_target).sum() + losses.extra
        learner.backward(share)
        total += torch.cat([share[None], losses.rows]).detach()
    loss, *sums = summed(*total.tolist())
    return Outcome(loss, np.array(sums) / batch.targets_per_row, weights)


def _row_means(batch: Batch, sums: list[Tensor]) -> np.ndarray:
    return np.array(summed(*torch.stack(sums).sum(0).tolist())) / batch.targets_per_row
