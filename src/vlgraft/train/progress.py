"""What a stage has done so far. Resuming needs only this, the weights and the optimizer."""

import msgspec


class StepResult(msgspec.Struct, array_like=True):
    step: int
    loss: float
    lr: float
    grad_norm: float
    rows: int
    tokens: int  # As if each row ran alone: shared tokens count for every row, padding for none.
    seconds: float
    ended_at: float  # Since the epoch.
    peak_memory_gb: float
    extras: dict[str, float]  # What only some methods measure.
    seconds_waited: float = 0  # Of its seconds, for data.


class Sample(msgspec.Struct):
    prompt: str
    reference: str
    answer: str


class Validation(msgspec.Struct):
    loss: float
    samples: list[Sample]


class Progress(msgspec.Struct):
    steps: list[StepResult] = []
    validations: dict[int, Validation] = {}  # By step.
    range_test: list[tuple[float, float]] = []  # Each rate, and the loss after a step at it.
    loss_scale: float | None = None

    @property
    def validation_losses(self) -> dict[int, float]:
        """Without step 0, so that looking at the start changes no decision."""
        return {step: each.loss for step, each in self.validations.items() if step}

    @property
    def best_step(self) -> int | None:
        losses = self.validation_losses
        return min(losses, key=losses.__getitem__, default=None)

    def has_stalled(self, patience: int | None) -> bool:
        if not patience or not (best := self.best_step):
            return False
        return sum(step > best for step in self.validations) >= patience
