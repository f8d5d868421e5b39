"""The optimizer's state, whole and by weight name, so that any number of ranks can take it up."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from vlgraft.model.batches import Batch
from vlgraft.model.tensor_files import read_tensors, write_tensors

STEM = "optimizer"
MOMENTS = ("exp_avg", "exp_avg_sq")


def save_optimizer(engine: Any, folder: Path) -> None:
    from deepspeed.utils import safe_get_full_optimizer_state

    def moments() -> Iterator[tuple[str, Tensor]]:
        for name, weight in _trained(engine).items():
            for key in MOMENTS:
                if engine.zero_optimization():
                    yield f"{name}/{key}", safe_get_full_optimizer_state(weight, key)
                else:
                    yield f"{name}/{key}", engine.basic_optimizer.state[weight][key]

    write_tensors(folder, STEM, moments())


def load_optimizer(engine: Any, folder: Path, num_steps: int, any_batch: Batch) -> None:
    from deepspeed.utils import safe_set_full_optimizer_state

    # ZeRO lays the state out in its first step. At a rate of 0, one changes no weight.
    engine.backward(engine(*any_batch.packs[0]).sum() * 0)
    engine.step()
    weights = _trained(engine)
    for label, saved in read_tensors(folder, STEM):
        name, key = label.split("/")
        if engine.zero_optimization():
            safe_set_full_optimizer_state(weights[name], saved.to(engine.device), key)
        else:
            engine.basic_optimizer.state[weights[name]][key].copy_(saved)
    for state in engine.basic_optimizer.state.values():
        state["step"].fill_(num_steps)


def _trained(engine: Any) -> dict[str, nn.Parameter]:
    return {name: each for name, each in engine.module.named_parameters() if each.requires_grad}
