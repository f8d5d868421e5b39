"""The training loop."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from vlgraft.errors import UserError
from vlgraft.launch import rank
from vlgraft.model.batches import Batch
from vlgraft.model.device import peak_memory_gb
from vlgraft.train.ranks import summed
from vlgraft.train.scaler import LossScaler, without_updates


class StepResult(NamedTuple):
    step: int
    loss: float
    lr: float
    grad_norm: float
    rows: int
    tokens: int  # As if each row ran alone: shared tokens count for every row, padding for none.
    seconds: float
    ended_at: float  # Since the epoch.
    peak_memory_gb: float
    val_loss: float | None = None


def train(
    engine: Any,
    batches: Iterable[Batch],
    schedule: Iterable[tuple[int, float]],  # Each step's number, and its share of the peak rates.
    seed: int = 0,
    scaler: LossScaler | None = None,
) -> Iterator[StepResult]:
    started = time.perf_counter()
    for batch, (step, factor) in zip(batches, schedule, strict=True):
        for group in engine.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        # Dropout depends on nothing but these, so a checkpoint needs no random state.
        dropout_seed = int(np.random.default_rng([seed, step, rank()]).integers(2**63))
        loss = _accumulate(engine, batch, dropout_seed, scaler)
        while scaler and scaler.overflowed() and scaler.lower():
            with without_updates(engine):
                engine.step()
            loss = _accumulate(engine, batch, dropout_seed, scaler)
        engine.step()
        if scaler:
            scaler.after_step(step)

        grad_norm = float(engine.get_global_grad_norm())
        grad_norm = math.inf if grad_norm < 0 else grad_norm  # ZeRO's sign for an overflow.
        if not math.isfinite(loss + grad_norm):
            raise UserError(
                f"Training overflowed at step {step}: the loss is {loss:.3g} and the gradient norm "
                f"is {grad_norm:.3g}. Nothing of that step was saved. Try a lower lr"
                + (", or bf16 or fp32." if scaler else ".")
            )
        lr, now = engine.optimizer.param_groups[0]["lr"], time.perf_counter()
        sizes = len(batch.rows), sum(row.num_tokens for row in batch.rows)
        yield StepResult(
            step, loss, lr, grad_norm, *sizes, now - started, time.time(), peak_memory_gb()
        )
        started = now


def _accumulate(engine: Any, batch: Batch, seed: int, scaler: LossScaler | None) -> float:
    """A step's loss is the mean over all of its targets, however its rows were spread out."""
    torch.manual_seed(seed)
    num_targets = sum(row.num_targets for row in batch.rows)
    scale = engine.world_size * (scaler.scale if scaler else 1)  # DeepSpeed averages over ranks.
    loss = torch.zeros((), device=engine.device)
    for pack, features in batch.packs:
        share = engine(pack, features).sum() / num_targets
        engine.backward(share * scale)
        loss += share.detach()
    return summed(loss.item())[0]
