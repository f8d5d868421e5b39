"""Runs one trial's stages, in the trial's folder: `python -m vlgraft.sweep.worker ORDER`."""

import sys
from contextlib import nullcontext

import msgspec
from filelock import FileLock

from vlgraft import paths, workspace
from vlgraft.console import user_errors_as_messages
from vlgraft.lifetime import end_with_parents


class Order(msgspec.Struct):
    until: str
    unshared: list[str] = []  # Stages whose results differ between trials.
    forced: str | None = None  # DVC's cache knows nothing of hardware, so it must not answer.


def run_stages(order: Order) -> None:
    for stage in workspace.stage_graph(order.until):
        # Of trials side by side, the first runs a stage that they share and the rest restore it.
        is_own = stage in order.unshared
        with nullcontext() if is_own else FileLock(paths.CACHE / "shared-stage.lock"):
            workspace.reproduce(stage, force=stage == order.forced)


if __name__ == "__main__":
    end_with_parents(always=True)
    with user_errors_as_messages():
        run_stages(msgspec.json.decode(sys.argv[1], type=Order))
