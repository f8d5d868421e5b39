"""The numbers that are reported for a step and for a whole stage."""

from collections.abc import Sequence
from statistics import fmean

from vlgraft.model.weights import full_shape
from vlgraft.train.progress import Progress, StepResult
from vlgraft.train.session import Training


def step_metrics(result: StepResult, progress: Progress) -> dict[str, float | None]:
    validation = progress.validations.get(result.step)
    return {
        "loss": result.loss,
        "lr": result.lr,
        "grad_norm": result.grad_norm,
        "val_loss": validation.loss if validation else None,
        "step_seconds": round(result.seconds, 4),
        **_speed_and_memory([result]),
        **result.extras,
    }


def run_metrics(training: Training) -> dict[str, float]:
    progress, results = training.progress, training.progress.steps
    last_tenth = results[-max(1, len(results) // 10) :]
    metrics = {
        "steps": len(results),
        "rows": sum(result.rows for result in results),
        "tokens": sum(result.tokens for result in results),
        "peak_lr": training.settings.peak_lr,
        "loss": fmean(result.loss for result in last_tenth),
        "seconds": round(sum(result.seconds for result in results), 1),
        "startup_seconds": round(training.startup_seconds, 1),
        "calibration_seconds": round(training.calibration_seconds, 2),
        **_speed_and_memory(results),
    }
    if best := progress.best_step:
        losses = progress.validation_losses
        metrics |= {"val_loss": losses[max(losses)], "best_val_loss": losses[best]}
        metrics["best_step"] = best
    return metrics


def size_metrics(training: Training) -> dict[str, float]:
    """Known before the first step. Only a model that starts at random has an estimate."""
    if not training.graft.base_models.design.from_scratch:
        return {}
    size = sum(full_shape(weight).numel() for weight in training.graft.language.parameters())
    lengths = training.dataset.data["num_tokens"].to_numpy()
    budget = sum(int(lengths[step].sum()) for step in training.steps)
    return {"parameters": size, "chinchilla_loss": round(chinchilla_loss(size, budget), 3)}


def chinchilla_loss(num_parameters: float, num_tokens: float) -> float:
    """Hoffmann et al. (2022). A guide to size against budget, not a forecast of the loss."""
    return 1.69 + 406.4 / num_parameters**0.34 + 410.7 / num_tokens**0.28


def _speed_and_memory(results: Sequence[StepResult]) -> dict[str, float]:
    seconds = sum(result.seconds for result in results)
    return {
        "rows_per_second": round(sum(result.rows for result in results) / seconds, 2),
        "tokens_per_second": round(sum(result.tokens for result in results) / seconds, 1),
        "data_wait_share": round(sum(result.seconds_waited for result in results) / seconds, 6),
        "peak_memory_gb": max(result.peak_memory_gb for result in results),
    }
