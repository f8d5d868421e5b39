"""Asks DVC for the workspace's graph, and has it run one stage."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo

from vlgraft.errors import UserError


def stage_graph(until: str | None = None) -> dict[str, list[str]]:
    """Each stage with those that it waits for, in an order in which they can run."""
    with _dvc() as repo:
        graph = repo.index.graph
        upstream = {stage.addressing: [each.addressing for each in graph[stage]] for stage in graph}
    if until and until not in upstream:
        raise UserError(f"There is no stage {until} to stop at. Choose from {', '.join(upstream)}.")
    order = list(TopologicalSorter(upstream).static_order())
    needed = {until} if until else set(order)
    for stage in reversed(order):
        needed.update(upstream[stage] if stage in needed else ())
    return {stage: upstream[stage] for stage in order if stage in needed}


def output_roots() -> set[str]:
    """The entries of the workspace that stages write to."""
    with _dvc() as repo:
        outputs = [each for stage in repo.index.stages if stage.cmd for each in stage.outs]
        return {os.path.relpath(each.fs_path).partition(os.sep)[0] for each in outputs}


def cache_folder() -> Path:
    with _dvc() as repo:
        return Path(repo.cache.local_cache_dir)


def reproduce(stage: str) -> bool:
    """Runs the stage or restores it from the cache. False if it was up to date."""
    # `dvc.yaml` says `python`, which must mean this one even if its environment is not activated.
    scripts, search_path = str(Path(sys.executable).parent), os.get_exec_path()
    if search_path[0] != scripts:
        os.environ["PATH"] = os.pathsep.join([scripts, *search_path])
    with _dvc() as repo:
        return bool(repo.reproduce(stage, single_item=True))


@contextmanager
def _dvc() -> Iterator[Repo]:
    # DVC's own API, because its command takes over a second to start for each stage.
    logging.getLogger("dvc").setLevel(logging.ERROR)
    try:
        with Repo() as repo:
            yield repo
    except DvcException as error:
        raise UserError(f"{error}: {error.__cause__}" if error.__cause__ else str(error)) from None
