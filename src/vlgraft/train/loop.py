"""The training loop."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from vlgraft.errors import UserError
from vlgraft.model.batches import Batch


class StepResult(NamedTuple):
    step: int
    loss: float
    lr: float
    grad_norm: float
    rows: int
    tokens: int  # As if each row ran alone: shared tokens count for every row, padding for none.
    seconds: float


def train(engine: Any, batches: Iterable[Batch], rates: Iterable[float]) -> Iterator[StepResult]:
    """A step's loss is the mean over all of its targets, however its rows were spread out."""
    started = time.perf_counter()
    for step, (batch, lr) in enumerate(zip(batches, rates, strict=True), start=1):
        num_targets = sum(row.num_targets for row in batch.rows)
        loss = torch.zeros((), device=engine.device)
        for pack, features in batch.packs:
            share = engine(pack, features).sum() / num_targets
            engine.backward(share * engine.world_size)  # DeepSpeed averages over ranks.
            loss += share.detach()
        for group in engine.optimizer.param_groups:
            group["lr"] = lr
        engine.step()
        dist.all_reduce(loss)

        grad_norm = float(engine.get_global_grad_norm())
        if not math.isfinite(loss.item() + grad_norm):
            raise UserError(
                f"Training overflowed at step {step}: the loss is {loss.item():.3g} and the "
                f"gradient norm is {grad_norm:.3g}. No model was saved. Try a lower lr."
            )
        tokens, now = sum(row.num_tokens for row in batch.rows), time.perf_counter()
        yield StepResult(step, loss.item(), lr, grad_norm, len(batch.rows), tokens, now - started)
        started = now
