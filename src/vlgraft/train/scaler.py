"""Loss scaling for fp16, whose small gradients would otherwise round to 0."""

import torch
from torch import Tensor

from vlgraft.train.ranks import summed

FIRST_SCALE = 2.0**16
STEPS_BETWEEN_RAISES = 500


class LossScaler:
    """Gradients are unscaled as they reach each weight, so clipping and ZeRO never see the scale.

    A step that overflows is run again at half the scale, so that none of its rows are lost.
    """

    def __init__(self, model: torch.nn.Module, scale: float | None = None) -> None:
        self.scale = scale or FIRST_SCALE
        self._checks: list[Tensor] = []
        for weight in model.parameters():
            if weight.requires_grad:
                weight.register_hook(self._unscale)

    def overflowed(self) -> bool:
        """On any rank, since the last call."""
        is_finite = bool(torch.stack(self._checks).sum().isfinite())
        self._checks.clear()
        return summed(not is_finite)[0] > 0

    def lower(self) -> bool:
        """False once the scale is not to blame."""
        self.scale /= 2
        return self.scale >= 1

    def after_step(self, step: int) -> None:
        if step % STEPS_BETWEEN_RAISES == 0:
            self.scale *= 2

    def _unscale(self, gradient: Tensor) -> Tensor:
        gradient = gradient / self.scale
        self._checks.append(gradient.sum())
        return gradient
