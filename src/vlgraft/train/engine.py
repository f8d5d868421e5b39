"""Puts a model and its optimizer on the DeepSpeed engine.

DeepSpeed runs in its fp32 mode at every precision. Trained weights are fp32, frozen ones are not
its concern, and autocast picks the precision of each product. So no ZeRO stage changes the result.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import ValidationError

from vlgraft.config.hardware import Hardware
from vlgraft.errors import UserError
from vlgraft.train.ranks import join_ranks

BUCKET_SIZE = 50_000_000  # Values. DeepSpeed's default would set 2 GB aside, even for adapters.


def engine_config(max_grad_norm: float | None, hardware: Hardware, stage: int) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": stage}
    if stage:
        zero |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), BUCKET_SIZE)
        zero["overlap_comm"] = False  # It needs to know in advance which pass is a step's last.
    to_cpu = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    if hardware.offload:
        zero["offload_optimizer"] = to_cpu
    if hardware.offload == "parameters":
        zero["offload_param"] = to_cpu
    config = {
        "train_micro_batch_size_per_gpu": 1,
        # A step has as many packs as its rows need, so the loop says when one ends.
        "managed_gradient_accumulation": False,
        # DeepSpeed measures the norm only when it clips.
        "gradient_clipping": max_grad_norm or math.inf,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        # PyTorch's fused AdamW runs on the CPU too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
    }
    return _merged(config, hardware.deepspeed or {})


def start_engine(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any]
) -> Any:
    join_ranks()
    import deepspeed

    try:
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise UserError(f"hardware.deepspeed: DeepSpeed refuses {key}: {problem['msg']}.") from None


@contextmanager
def stepping_with(engine: Any, replacement: Callable[[], object]) -> Iterator[None]:
    """The engine's step then gathers and clears gradients as ever, but updates no weight."""
    optimizer = engine.basic_optimizer
    step, optimizer.step = optimizer.step, lambda *_, **__: replacement()
    try:
        yield
    finally:
        optimizer.step = step


@contextmanager
def without_clipping(engine: Any) -> Iterator[None]:
    is_zero = engine.zero_optimization()
    owner, name = (
        (engine.optimizer, "clip_grad") if is_zero else (engine._config, "gradient_clipping")
    )
    limit = getattr(owner, name)
    setattr(owner, name, math.inf)
    try:
        yield
    finally:
        setattr(owner, name, limit)


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = {key for key in over if isinstance(base.get(key), dict) and isinstance(over[key], dict)}
    return {**base, **over, **{key: _merged(base[key], over[key]) for key in both}}
