"""Profile mode: a few steps under `torch.profiler`, and no model."""

from collections.abc import Generator
from pathlib import Path

import torch
from torch.profiler import profile, schedule, supported_activities

from vlgraft.errors import UserError
from vlgraft.launch import rank
from vlgraft.train.progress import StepResult
from vlgraft.train.session import Training

NUM_UNRECORDED_STEPS = 2  # One compiles and fills caches, and one warms the profiler up.
NUM_OPERATIONS = 30
TRACE, TABLE = "trace.json.gz", "operations.txt"


def profiled_steps(
    training: Training, num_steps: int, folder: Path
) -> Generator[StepResult, None, None]:
    """The first rank writes its trace and its slowest operations to `folder`."""
    total = NUM_UNRECORDED_STEPS + num_steps
    if total > len(training.steps):
        raise UserError(f"Profiling {num_steps} steps needs a budget of {total} steps or more.")

    def write(profiler: profile) -> None:
        if rank() == 0:
            profiler.export_chrome_trace(str(folder / TRACE))
            time = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
            table = profiler.key_averages().table(time, NUM_OPERATIONS)
            (folder / TABLE).write_text(table, encoding="utf-8")

    rates = [(step, training.schedule.factor(step)) for step in range(1, total + 1)]
    phases = schedule(wait=1, warmup=1, active=num_steps, repeat=1)
    with (
        training.started(),
        profile(activities=supported_activities(), schedule=phases, on_trace_ready=write) as tracer,
    ):
        for result in training.train(training.steps[:total], rates):
            tracer.step()
            training.progress.steps.append(result)
            yield result
