"""SophiaG (Liu et al., 2023): momentum over an estimate of the Hessian's diagonal, clipped."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlgraft.data.packs import Pack
from vlgraft.model.batches import Batch
from vlgraft.model.head import Head
from vlgraft.model.loss import predicted_tokens
from vlgraft.train.engine import stepping_with, without_clipping
from vlgraft.train.learner import Learner
from vlgraft.train.ranks import summed


class SophiaG(torch.optim.Optimizer):
    """Each value is updated from its own state alone, so ZeRO may flatten and split the weights."""

    def __init__(
        self,
        groups: Any,
        betas: tuple[float, float] = (0.965, 0.99),
        rho: float = 0.05,
        eps: float = 1e-15,
    ) -> None:
        options = {"lr": 0, "betas": betas, "rho": rho, "eps": eps, "weight_decay": 0}
        super().__init__(groups, options)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group, weight, momentum, hessian in self._with_gradients():
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            momentum.lerp_(weight.grad, 1 - group["betas"][0])
            weight.sub_(_ratio(group, momentum, hessian).clamp_(-1, 1), alpha=group["lr"])

    @torch.no_grad()
    def update_hessian(self, num_tokens: int) -> Tensor:
        """From the gradient against that many sampled targets. Counts unclipped and all values.

        The count goes into the average with its own gradient, since it differs between steps.
        """
        counts = torch.zeros(2, dtype=torch.float64)
        for group, weight, momentum, hessian in self._with_gradients():
            hessian.lerp_(num_tokens * weight.grad.square(), 1 - group["betas"][1])
            counts[0] += (_ratio(group, momentum, hessian).abs_() < 1).sum().cpu()
            counts[1] += weight.numel()
        return counts

    def _with_gradients(self) -> Iterator[tuple[dict[str, Any], Any, Tensor, Tensor]]:
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[weight]):
                    state.update({key: torch.zeros_like(weight) for key in ("momentum", "hessian")})
                yield group, weight, state["momentum"], state["hessian"]


def estimate_hessian(
    every_steps: int, learner: Learner, batch: Batch, _: object
) -> dict[str, float]:
    """On the step's own rows, against targets that the model samples itself."""
    if learner.step % every_steps:
        return {}

    def sampled(pack: Pack, states: Tensor, head: Head) -> Tensor:
        # A number for each position of each row, the same in whichever pack and rank that falls.
        random = np.random.default_rng([learner.seed, learner.step])
        numbers = random.random((pack.positions.max() + 1, pack.num_rows), np.float32)
        draws = numbers[pack.positions[pack.target_slots], pack.target_rows]
        return predicted_tokens(states, head, torch.from_numpy(draws).to(states.device))

    def passes() -> None:
        for number in range(len(batch.packs)):
            learner.backward(learner.forward(batch, number, sampled).rows.sum() / batch.num_targets)

    learner.accumulate(passes)
    engine, counts = learner.engine, torch.zeros(2, dtype=torch.float64)
    # The engine's step is what averages gradients over ranks and hands each optimizer its share.
    with (
        without_clipping(engine),
        stepping_with(
            engine, lambda: counts.add_(engine.basic_optimizer.update_hessian(batch.num_targets))
        ),
    ):
        engine.step()
    num_unclipped, num_values = summed(*counts.tolist())
    return {"unclipped_share": num_unclipped / num_values}


def _ratio(group: dict[str, Any], momentum: Tensor, hessian: Tensor) -> Tensor:
    return momentum / (group["rho"] * hessian).add_(group["eps"])
