"""The share of the peak learning rate that each step takes."""

import math
from collections.abc import Callable, Iterable

from vlgraft.config.methods import Plateau
from vlgraft.config.training import TrainSettings
from vlgraft.errors import UserError

ONE_CYCLE_DIVISOR = 25


def _cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2


# From the share of the steps after warm-up that lie behind. It never reaches 1, so no step is idle.
DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": _cosine,
    "linear": lambda share: 1 - share,
    "constant": lambda _: 1,
    "plateau": lambda _: 1,
}


class Schedule:
    def __init__(self, settings: TrainSettings, num_steps: int) -> None:
        usual = "constant" if settings.optimizer == "schedule_free" else "cosine"
        self._name, self._plateau = settings.schedule or usual, settings.plateau
        self._num_steps, self._num_warmup = num_steps, settings.warmup_steps(num_steps)
        self._floor = min(1, settings.min_lr / settings.peak_lr) if settings.min_lr else 0
        if self._num_warmup > num_steps:
            raise UserError(f"A warmup of {settings.warmup} outlasts the {num_steps} steps in all.")

    def factor(self, step: int, validation_losses: Iterable[float] = ()) -> float:
        """Steps count from 1. The losses are those of the validations before this one."""
        if self._name == "one_cycle":
            return self._one_cycle(step)
        if step <= self._num_warmup:
            height = step / (self._num_warmup + 1)
        else:
            behind = step - 1 - self._num_warmup
            height = DECAYS[self._name](behind / (self._num_steps - self._num_warmup))
        factor = self._floor + (1 - self._floor) * height
        if self._name == "plateau":
            factor *= self._plateau.factor ** _num_plateaus(validation_losses, self._plateau)
        return max(factor, self._floor)

    def _one_cycle(self, step: int) -> float:
        top = max(1, self._num_warmup)
        if step < top:
            low, distance = 1 / ONE_CYCLE_DIVISOR, (top - step) / (top - 1)
        else:
            low, distance = 1 / ONE_CYCLE_DIVISOR**2, (step - top) / max(1, self._num_steps - top)
        return low + (1 - low) * _cosine(distance)


def _num_plateaus(losses: Iterable[float], settings: Plateau) -> int:
    best, waited, count = math.inf, 0, 0
    for loss in losses:
        best, waited = (loss, 0) if loss < best else (best, waited + 1)
        if waited > settings.patience:
            waited, count = 0, count + 1
    return count
