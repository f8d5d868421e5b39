"""The optimizer's state, whole and by weight name, so that any number of ranks can take it up."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vlgraft.launch import rank
from vlgraft.model.batches import Batch
from vlgraft.model.tensor_files import read_tensors, write_tensors

STEM = "optimizer"
ITERATES = "iterates"
COUNTERS = "counters.json"
COUNTER_KEYS = ("k", "weight_sum", "lr_max")  # What schedule-free keeps for each group.


def whole_states(engine: Any) -> Iterator[tuple[str, nn.Parameter, dict[str, Tensor]]]:
    """Each trained weight with its name and its state. Every rank must draw them all."""
    from deepspeed.utils import safe_get_full_optimizer_state

    def arrays(state: dict[str, Any]) -> dict[str, Tensor]:
        return {key: each for key, each in state.items() if torch.is_tensor(each) and each.ndim}

    states = engine.basic_optimizer.state
    keys = sorted({key for state in states.values() for key in arrays(state)})
    _link_states(engine)
    for name, weight in _trained(engine.module).items():
        if engine.zero_optimization():
            yield name, weight, {key: safe_get_full_optimizer_state(weight, key) for key in keys}
        else:
            yield name, weight, arrays(states[weight])


def save_optimizer(engine: Any, folder: Path, with_iterates: bool) -> None:
    """`with_iterates` if the bundle beside it has other weights than those that train."""

    def states() -> Iterator[tuple[str, Tensor]]:
        for name, _, state in whole_states(engine):
            yield from ((f"{name}/{key}", each) for key, each in state.items())

    write_tensors(folder, STEM, states())
    if with_iterates:
        write_tensors(folder, ITERATES, _trained(engine.module).items())
    if rank() == 0:
        groups = engine.basic_optimizer.param_groups
        counters = [{key: group[key] for key in COUNTER_KEYS if key in group} for group in groups]
        (folder / COUNTERS).write_text(json.dumps(counters))


@torch.no_grad()
def load_iterates(model: nn.Module, folder: Path) -> None:
    """Before the engine starts, as ZeRO then makes its own copies."""
    weights = _trained(model)
    for name, saved in read_tensors(folder, ITERATES):
        weights[name].copy_(saved)


def load_optimizer(engine: Any, folder: Path, num_steps: int, any_batch: Batch) -> None:
    from deepspeed.utils import safe_set_full_optimizer_state

    # ZeRO lays the state out in its first step. At a rate of 0, one changes no weight.
    losses = engine(*any_batch.packs[0])
    engine.backward((losses.rows.sum() + losses.extra) * 0)
    engine.step()
    _link_states(engine)
    weights, optimizer = _trained(engine.module), engine.basic_optimizer
    for label, saved in read_tensors(folder, STEM):
        name, key = label.split("/")
        if engine.zero_optimization():
            safe_set_full_optimizer_state(weights[name], saved.to(engine.device), key)
        else:
            optimizer.state[weights[name]][key].copy_(saved)
    for state in (each for each in optimizer.state.values() if "step" in each):
        state["step"] += num_steps - state["step"]  # An int or a tensor, as the optimizer has it.
    counters = json.loads((folder / COUNTERS).read_text())
    for group, own in zip(optimizer.param_groups, counters, strict=True):
        group.update(own)


def _link_states(engine: Any) -> None:
    """ZeRO 1 and 2 map weights to their state when only the first group has any."""
    if engine.zero_optimization_stage() in (1, 2):
        engine.optimizer._relink_hp_params_optimizer_state()


def _trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}
