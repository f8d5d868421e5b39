"""How the training processes find each other, and agree."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from vlgraft.errors import Outage, Stopped, first_line
from vlgraft.launch import RENDEZVOUS_VARIABLE, num_ranks, rank
from vlgraft.model.device import local_device

Value = TypeVar("Value")

SIGNS_OF_A_LOST_PEER = ("gloo", "NCCL", "Connection closed", "Connection reset")


def join_ranks() -> None:
    on_gpu = torch.cuda.is_available()
    os.environ["DS_ACCELERATOR"] = "cuda" if on_gpu else "cpu"
    import deepspeed

    if not on_gpu:
        # Otherwise DeepSpeed compiles a shared-memory all-reduce, which needs a C++ compiler.
        deepspeed.ops.__compatible_ops__ = {}
    if not dist.is_initialized():
        for name, value in {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"}.items():
            os.environ.setdefault(name, value)
        local_device()
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=_store(), rank=rank(), world_size=num_ranks())
    deepspeed.init_distributed()


def leave_ranks() -> None:
    """Only after success: a rank that failed would wait here for those that wait for it."""
    dist.barrier()
    dist.destroy_process_group()


def summed(*values: float) -> list[float]:
    """Each value, added up over the ranks."""
    if num_ranks() == 1:
        return list(values)
    totals = torch.tensor(values, dtype=torch.float64, device=local_device())
    dist.all_reduce(totals)
    return totals.tolist()


def from_first_rank(value: Value) -> Value:
    box = [value]
    if num_ranks() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def least(value: int) -> int:
    smallest = torch.tensor(value, device=local_device())
    dist.all_reduce(smallest, dist.ReduceOp.MIN)
    return int(smallest)


@contextmanager
def working_together() -> Iterator[None]:
    """Ranks that finish or stop leave together: the launcher kills the rest once one has gone."""
    try:
        yield
        leave_ranks()
    except Stopped:
        leave_ranks()
        raise
    except RuntimeError as error:
        if num_ranks() > 1 and any(sign in str(error) for sign in SIGNS_OF_A_LOST_PEER):
            cause = first_line(error).rpartition("] ")[2].partition(". ")[0]
            raise Outage(f"Rank {rank()} lost contact with another rank: {cause}") from None
        raise


def _store() -> Any:
    """On one machine, ranks meet through a file and talk on loopback. No port is chosen or open."""
    if num_ranks() > 1 and RENDEZVOUS_VARIABLE not in os.environ:
        return None  # Several nodes, which meet at the launcher's MASTER_ADDR.
    loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if num_ranks() == 1:
        return dist.HashStore()
    return dist.FileStore(os.environ[RENDEZVOUS_VARIABLE], num_ranks())
