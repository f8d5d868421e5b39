"""Spreads chunks of work over processes. Results keep their order, whatever the number."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from vlgraft.errors import UserError

Task = TypeVar("Task")
Result = TypeVar("Result")

MOST_BY_DEFAULT = 16  # The one process that feeds them cannot keep more busy.
FEWEST_TASKS = 3  # Fewer are done sooner than workers start.

_function: Callable[[Any], Any]  # Set in each worker.


def in_workers(
    function: Callable[[Task], Result], tasks: Iterable[Task], num_workers: int | None
) -> Iterator[Result]:
    """Like `map`. It draws only a few tasks ahead, so memory does not grow with their number."""
    num_workers = num_workers or min(_num_cores(), MOST_BY_DEFAULT)
    tasks = iter(tasks)
    first = deque(islice(tasks, FEWEST_TASKS))
    if num_workers == 1 or len(first) < FEWEST_TASKS:
        yield from map(function, chain(first, tasks))
        return
    # A fork shares the loaded tokenizer. A new interpreter would take seconds to import it.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(num_workers, context, _start, (function,))
    pending: deque[Future[Result]] = deque()
    try:
        for task in chain(first, tasks):
            pending.append(pool.submit(_run, task))
            if len(pending) > 2 * num_workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError(
            "A worker was killed, most likely for lack of memory. Set hardware.num_workers lower."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # Collecting would touch, and so copy, every page of the parent.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports it, once.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(task: Any) -> Any:
    return _function(task)
