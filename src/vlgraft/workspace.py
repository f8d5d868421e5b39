"""Asks DVC for the workspace's graph, and has it run one stage."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo
from networkx import transitive_reduction

from vlgraft.errors import UserError
from vlgraft.reports import DEFER_SUMMARY_VARIABLE, RECORD

RAN, RESTORED, UP_TO_DATE = "ran", "restored from the cache", "up to date"
_one_at_a_time = threading.Lock()  # A sweep's threads each make trials.


def stage_graph(until: str | None = None) -> dict[str, list[str]]:
    """Each stage with those that it waits for, in an order in which they can run."""
    with _dvc() as repo:
        graph = transitive_reduction(repo.index.graph)  # Or most stages would wait for most.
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


def reproduce(stage: str, force: bool = False) -> str:
    """Runs the stage if it must, and returns which of the three outcomes it had."""
    # `dvc.yaml` says `python`, which must mean this one even if its environment is not activated.
    scripts, search_path = str(Path(sys.executable).parent), os.get_exec_path()
    if search_path[0] != scripts:
        os.environ["PATH"] = os.pathsep.join([scripts, *search_path])
    restored = []

    def note(record: logging.LogRecord) -> bool:
        restored.append("is cached" in record.getMessage())
        return False

    log = logging.getLogger("dvc.stage.cache")  # DVC tells of its run cache in no other way.
    log.setLevel(logging.INFO)
    log.addFilter(note)
    try:
        with _dvc() as repo:
            has_changed = repo.reproduce(stage, single_item=True, force=force)
    finally:
        log.removeFilter(note)
    return RESTORED if any(restored) else RAN if has_changed else UP_TO_DATE


def was_killed(error: UserError) -> bool:
    """Whether SIGKILL ended the stage's command. A shell in between reports that as 137."""
    return str(error).endswith(("exited with -9", "exited with 137"))


def record(folder: Path, until: str, status: str = "FINISHED", parent: str = "") -> None:
    """Writes the MLflow row of a run that ends before the stage that would."""
    command = [sys.executable, "-m", f"stages.{RECORD}", until, status, parent]
    environment = os.environ | {DEFER_SUMMARY_VARIABLE: "1"}
    result = subprocess.run(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True)
    if result.returncode:
        raise UserError(result.stderr.strip().removeprefix("Error: "))


@contextmanager
def _dvc() -> Iterator[Repo]:
    # DVC's own API, because its command takes over a second to start for each stage.
    logging.getLogger("dvc").setLevel(logging.ERROR)
    try:
        with _one_at_a_time, Repo() as repo:
            yield repo
    except DvcException as error:
        raise UserError(f"{error}: {error.__cause__}" if error.__cause__ else str(error)) from None
