"""Puts a model and its optimizer on the DeepSpeed engine."""

import math
import os
from typing import Any

import torch
import torch.distributed as dist

from vlgraft.launch import RENDEZVOUS_VARIABLE


def adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    # The loop sets the rate. With 0.999, the large early gradients would damp hundreds of steps.
    return torch.optim.AdamW(trained, lr=0, betas=(0.9, 0.95), weight_decay=0, fused=True)


def start_engine(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, max_grad_norm: float | None
) -> Any:
    on_gpu = torch.cuda.is_available()
    os.environ["DS_ACCELERATOR"] = "cuda" if on_gpu else "cpu"
    import deepspeed

    if not dist.is_initialized():
        _join_ranks("nccl" if on_gpu else "gloo")
    if not on_gpu:
        # Otherwise DeepSpeed compiles a shared-memory all-reduce, which needs a C++ compiler.
        deepspeed.ops.__compatible_ops__ = {}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        # A step has as many packs as its rows need, so the loop says when one ends.
        "managed_gradient_accumulation": False,
        # DeepSpeed measures the norm only when it clips.
        "gradient_clipping": max_grad_norm or math.inf,
        # The state of a projector and adapters is too small to be worth sharding.
        "zero_optimization": {"stage": 0},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def leave_ranks() -> None:
    """Only after success: a rank that failed would wait here for those that wait for it."""
    dist.destroy_process_group()


def _join_ranks(backend: str) -> None:
    """Ranks meet through a file, so runs on one machine never compete for a port."""
    num_ranks = int(os.environ.setdefault("WORLD_SIZE", "1"))
    rank = int(os.environ.setdefault("RANK", "0"))
    os.environ.setdefault("LOCAL_RANK", "0")
    if os.uname().sysname == "Linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    store = (
        dist.FileStore(os.environ[RENDEZVOUS_VARIABLE], num_ranks)
        if num_ranks > 1
        else dist.HashStore()
    )
    dist.init_process_group(backend, store=store, rank=rank, world_size=num_ranks)
