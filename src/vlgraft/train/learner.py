"""A model on the engine: its passes, and its updates. Objectives and optimizers work through it."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from vlgraft.errors import Overflow
from vlgraft.launch import rank
from vlgraft.model.batches import Batch
from vlgraft.model.packed import Losses, Pick
from vlgraft.train.engine import stepping_with
from vlgraft.train.scaler import LossScaler

Result = TypeVar("Result")


class Learner:
    def __init__(self, engine: Any, seed: int = 0, scaler: LossScaler | None = None) -> None:
        self.engine, self.seed, self.scaler = engine, seed, scaler
        self.step = 0

    def begin(self, step: int, factor: float) -> float:
        """Sets each part's rate to that share of its peak, and returns the main one."""
        self.step, groups = step, self.engine.optimizer.param_groups
        for group in groups:
            group["lr"] = group["peak_lr"] * factor
        return groups[0]["lr"]

    def forward(self, batch: Batch, number: int, pick: Pick | None = None) -> Losses:
        """Dropout depends on nothing but these, so a checkpoint needs no random state."""
        random = np.random.default_rng([self.seed, self.step, rank(), number])
        _generator(self.engine.device).manual_seed(int(random.integers(2**63)))
        return self.engine(*batch.packs[number], pick)

    def backward(self, loss: Tensor) -> None:
        scale = self.scaler.scale if self.scaler else 1
        self.engine.backward(loss * scale * self.engine.world_size)  # It averages over ranks.

    def accumulate(self, passes: Callable[[], Result]) -> Result:
        """Runs passes that leave gradients, again if fp16's scale made those overflow."""
        result = passes()
        while self.scaler and self.scaler.overflowed() and self.scaler.lower():
            with stepping_with(self.engine, lambda: None):  # This only clears them.
                self.engine.step()
            result = passes()
        return result

    def update(self, loss: float) -> float:
        """Returns the gradient's norm."""
        self.engine.step()
        if self.scaler:
            self.scaler.after_step(self.step)
        norm = float(self.engine.get_global_grad_norm())
        norm = math.inf if norm < 0 else norm  # ZeRO's sign for an overflow.
        if not math.isfinite(loss + norm):
            raise Overflow(
                f"Training overflowed at step {self.step}: the loss is {loss:.3g} and the gradient "
                f"norm is {norm:.3g}. Nothing of that step was saved. Try a lower lr"
                + (", or bf16 or fp32." if self.scaler else ".")
            )
        return norm


def _generator(device: torch.device) -> torch.Generator:
    """`torch.manual_seed` would seed every kind of device, which takes a millisecond."""
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
