"""The optimizers, and the groups of weights that share a rate and a decay."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from vlgraft.config.training import TrainSettings
from vlgraft.model.weights import full_shape
from vlgraft.train.loop import AfterStep
from vlgraft.train.optimizer_state import whole_states
from vlgraft.train.sophia import SophiaG, estimate_hessian

Groups = list[dict[str, Any]]

# With a second beta of 0.999, the large early gradients would damp hundreds of steps.
USUAL: dict[str, Any] = {"betas": (0.9, 0.95)}


def _adamw(groups: Groups, settings: TrainSettings) -> Optimizer:
    return torch.optim.AdamW(groups, 0, **USUAL | _given(settings), fused=True)


def _adafactor(groups: Groups, settings: TrainSettings) -> Optimizer:
    """PyTorch's scales each update by its weights' size, which holds new adapters near 0."""
    from transformers.optimization import Adafactor

    eps = (settings.eps or 1e-30, 0)
    return Adafactor(groups, 0, eps, scale_parameter=False, relative_step=False)


def _schedule_free(groups: Groups, settings: TrainSettings) -> Optimizer:
    """It weighs its average by the rates that it is given, so their warm-up acts as its own."""
    from schedulefree import AdamWScheduleFree

    optimizer = AdamWScheduleFree(groups, 0, **USUAL | _given(settings))
    optimizer.train()
    return optimizer


def _sophia(groups: Groups, settings: TrainSettings) -> Optimizer:
    return SophiaG(groups, rho=settings.sophia.rho, **_given(settings))


class Kind(NamedTuple):
    build: Callable[[Groups, TrainSettings], Optimizer]
    after_step: Callable[[TrainSettings], Sequence[AfterStep]] = lambda _: ()
    ships_an_average: bool = False  # It trains at other weights than those that should be used.


OPTIMIZERS = {
    "adamw": Kind(_adamw),
    "adafactor": Kind(_adafactor),
    "schedule_free": Kind(_schedule_free, ships_an_average=True),
    "sophia": Kind(_sophia, lambda own: [partial(estimate_hessian, own.sophia.every_steps)]),
}


def weight_groups(parts: Mapping[nn.Parameter, list[str]], settings: TrainSettings) -> Groups:
    """`parts` names those of each weight, narrowest first. The main rate's group comes first."""
    rates: dict[Any, float] = settings.part_lr or {}
    members = defaultdict(list)
    for weight, own in parts.items():
        if weight.requires_grad:
            rate = next((rates[part] for part in own if part in rates), settings.peak_lr)
            decays = len(full_shape(weight)) > 1 and "norms" not in own
            members[rate, settings.weight_decay * decays].append(weight)
    groups = [
        {"params": weights, "peak_lr": rate, "weight_decay": decay}
        for (rate, decay), weights in members.items()
    ]
    return sorted(groups, key=lambda group: group["peak_lr"] != settings.peak_lr)


@contextmanager
def averaged_weights(engine: Any) -> Iterator[None]:
    """Schedule-free's average, for this block alone. Its own `eval` would round the iterates."""
    share = 1 - 1 / engine.basic_optimizer.param_groups[0]["betas"][0]
    iterates = {each: each.data for each in engine.module.parameters() if each.requires_grad}
    try:
        for _, weight, state in whole_states(engine):
            weight.data = weight.data.lerp(state["z"].to(weight.device), share)
        yield
    finally:
        for weight, iterate in iterates.items():
            weight.data = iterate


def _given(settings: TrainSettings) -> dict[str, Any]:
    return settings.model_dump(include={"betas", "eps"}, exclude_none=True)
