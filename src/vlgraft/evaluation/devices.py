"""Runs a function once on each of this machine's devices. They need not talk to each other."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

import torch

from vlgraft.environment import quiet_dependencies
from vlgraft.errors import Outage
from vlgraft.lifetime import end_with_parents

Share = TypeVar("Share")
Result = TypeVar("Result")


def on_devices(work: Callable[[Share], Result], shares: Sequence[Share]) -> list[Result]:
    if len(shares) == 1:
        return [work(shares[0])]
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    with ProcessPoolExecutor(len(shares), context, _set_up) as pool:
        futures = [
            pool.submit(_as_rank, work, x, rank, len(shares)) for rank, x in enumerate(shares)
        ]
        try:
            for future in as_completed(futures):
                future.result()
        except BaseException as error:
            for child in multiprocessing.active_children():  # Or the error would wait for them.
                child.kill()
            if isinstance(error, BrokenProcessPool):
                raise Outage(
                    "An evaluating process died, most likely for lack of memory."
                ) from None
            raise
    return [future.result() for future in futures]


def _set_up() -> None:
    quiet_dependencies()
    end_with_parents(always=True)


def _as_rank(work: Callable[[Share], Result], share: Share, rank: int, num_ranks: int) -> Result:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(num_ranks))
    torch.set_num_threads(max(1, torch.get_num_threads() // num_ranks))
    return work(share)
