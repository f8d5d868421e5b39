"""The training loop. Every method is an objective, an optimizer, a schedule or a model."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from vlgraft.model.batches import Batch
from vlgraft.model.device import peak_memory_gb
from vlgraft.train.learner import Learner
from vlgraft.train.objectives import Outcome, uniform
from vlgraft.train.progress import StepResult

# Work that follows an update. It returns what it measured.
AfterStep = Callable[[Learner, Batch, Outcome], dict[str, float]]


def train(
    learner: Learner,
    batches: Iterable[Batch],
    schedule: Iterable[tuple[int, float]],  # Each step's number, and its share of the peak rates.
    objective: Callable[[Learner, Batch], Outcome] = uniform,
    after_step: Sequence[AfterStep] = (),
) -> Iterator[StepResult]:
    started = time.perf_counter()
    for batch, (step, factor) in zip(batches, schedule, strict=True):
        lr = learner.begin(step, factor)
        outcome = learner.accumulate(partial(objective, learner, batch))
        grad_norm = learner.update(outcome.loss)
        extras: dict[str, float] = {}
        for work in after_step:
            extras |= work(learner, batch, outcome)

        sizes = len(batch.rows), sum(row.num_tokens for row in batch.rows)
        times = time.perf_counter() - started, time.time()
        memory, waited = peak_memory_gb(), batch.seconds_waited
        yield StepResult(step, outcome.loss, lr, grad_norm, *sizes, *times, memory, extras, waited)
        started = time.perf_counter()
