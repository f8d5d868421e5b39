"""`lr: auto`: trains a throwaway model at ever higher rates, to see where it learns and breaks."""

import gc
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from vlgraft.config.training import TrainSettings
from vlgraft.console import progress
from vlgraft.errors import Overflow, UserError
from vlgraft.train.session import Training
from vlgraft.train.validation import mean_loss

RATES = np.logspace(-6, 0, 49).tolist()
DIVERGED = 1.5  # Times the first loss.
MARGIN = 10  # The loss is least at a rate that is already too high to keep up.

Curve = Sequence[tuple[float, float]]


def range_test(
    new_training: Callable[[TrainSettings], Training], settings: TrainSettings
) -> list[tuple[float, float]]:
    """Each rate, with the loss after a step at it: on fixed rows, or noise would drown it."""
    changes = {"lr": 1.0, "budget": f"{len(RATES) + 1} steps", "warmup": 0, "min_lr": 0}
    training = new_training(settings.model_copy(update=changes))
    curve = _sweep(training)
    training.learner.engine.destroy()
    del training
    gc.collect()
    torch.cuda.empty_cache()
    if len(curve) < 2 or min(loss for _, loss in curve) >= curve[0][1]:
        raise UserError("lr: auto found no rate that lowers the loss. Set lr to a number.")
    return curve


def suggested_rate(curve: Curve) -> float:
    best, _ = min(curve, key=lambda point: point[1])
    return float(f"{best / MARGIN:.2g}")


def plot_range_test(curve: Curve, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, rate = Figure(figsize=(6, 4), layout="tight"), suggested_rate(curve)
    axes = figure.subplots()
    axes.semilogx(*zip(*curve, strict=True), marker=".")
    axes.axvline(rate, color="tab:red", linestyle="--", label=f"suggested: {rate:g}")
    axes.set(xlabel="learning rate", ylabel="loss on fixed rows", title="Range test")
    axes.legend()
    figure.savefig(path, dpi=120)


def _sweep(training: Training) -> list[tuple[float, float]]:
    fixed_rows, *steps = training.steps
    curve: list[tuple[float, float]] = []
    with suppress(Overflow), training.started():
        results = training.train(steps, enumerate(RATES, start=1))
        for result in progress(results, "Range test", "steps", len(RATES)):
            with training.final_weights():
                loss = mean_loss(training.learner.engine, training.loader, fixed_rows, 2**30)
            if not math.isfinite(loss) or (curve and loss > DIVERGED * curve[0][1]):
                break
            curve.append((RATES[result.step - 1], loss))
    return curve
