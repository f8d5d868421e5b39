"""The numbers that are reported for a step and for a whole stage."""

import resource
import sys
from collections.abc import Sequence
from statistics import fmean

import torch

from vlgraft.train.loop import StepResult


def step_metrics(result: StepResult) -> dict[str, float]:
    return {
        "loss": result.loss,
        "lr": result.lr,
        "grad_norm": result.grad_norm,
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
        "peak_memory_gb": round(_peak_memory_bytes() / 1e9, 2),
    }


def _peak_memory_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
