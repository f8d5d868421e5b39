"""The numbers that are reported for a step and for a whole stage."""

from collections.abc import Sequence
from statistics import fmean

from vlgraft.train.loop import StepResult


def step_metrics(result: StepResult) -> dict[str, float | None]:
    return {
        "loss": result.loss,
        "lr": result.lr,
        "grad_norm": result.grad_norm,
        "val_loss": result.val_loss,
        **_speed_and_memory([result]),
    }


def run_metrics(results: Sequence[StepResult]) -> dict[str, float]:
    last_tenth = results[-max(1, len(results) // 10) :]
    return {
        "steps": len(results),
        "rows": sum(result.rows for result in results),
        "loss": fmean(result.loss for result in last_tenth),
        "seconds": round(sum(result.seconds for result in results), 1),
        **_speed_and_memory(results),
    }


def _speed_and_memory(results: Sequence[StepResult]) -> dict[str, float]:
    seconds = sum(result.seconds for result in results)
    return {
        "rows_per_second": round(sum(result.rows for result in results) / seconds, 2),
        "tokens_per_second": round(sum(result.tokens for result in results) / seconds, 1),
        "peak_memory_gb": max(result.peak_memory_gb for result in results),
    }
