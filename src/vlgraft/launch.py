"""Starts one training process for each device, through DeepSpeed's launcher."""

import base64
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from vlgraft.errors import Outage, UserError

if TYPE_CHECKING:
    from vlgraft.config.hardware import Hardware

RENDEZVOUS_VARIABLE = "VLGRAFT_RENDEZVOUS"
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
RANK_FLAG = "--as-rank"  # An argument, because ssh does not pass the environment on.
LAUNCHER_OPTIONS = ("--quiet", "--no_local_rank", "--module")


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def num_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_launched() -> bool:
    return RANK_FLAG in sys.argv


def become_rank(module: str, hardware: "Hardware") -> None:
    """Returns in each process that should train.

    With several devices it has DeepSpeed's launcher run `module` once for each, and exits with
    their status. One device needs no launcher, which saves importing DeepSpeed twice.
    """
    if is_launched():
        return
    if hardware.hostfile:
        from vlgraft.nodes import lead_nodes

        lead_nodes(module, hardware)
        sys.exit()
    devices = local_devices(hardware.num_devices)
    if len(devices) == 1:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        return
    world = base64.urlsafe_b64encode(json.dumps({"localhost": devices}).encode()).decode()
    threads = max(1, (os.cpu_count() or 1) // len(devices))
    with tempfile.TemporaryDirectory() as scratch:
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
        environment[RENDEZVOUS_VARIABLE] = f"{scratch}/ranks"
        run_launcher("launch", [f"--world_info={world}"], module, environment)
    sys.exit()


def run_launcher(
    launcher: str,
    options: Sequence[str],
    module: str,
    environment: Mapping[str, str] = os.environ,
    each_second: Callable[[], None] = lambda: None,
) -> None:
    """Returns only if every rank succeeds."""
    import psutil

    command = [sys.executable, "-m", f"deepspeed.launcher.{launcher}", *options]
    process = psutil.Popen([*command, *LAUNCHER_OPTIONS, module, RANK_FLAG], env=environment)

    def pass_on(*_: object) -> None:
        # Straight to the ranks: the launcher would give them only 30 seconds to save.
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            ranks = [each for each in family if "deepspeed.launcher" not in str(each.cmdline())]
            for each in ranks or family:
                each.terminate()

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGINT, lambda *_: None)  # The terminal sends it to the ranks itself.
    while (status := process.poll()) is None:
        each_second()
        with suppress(psutil.TimeoutExpired):
            process.wait(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if status < 0 or status > 256 - signal.NSIG:  # The launcher exits with minus the signal.
        name = signal.Signals(-status % 256).name
        hint = ", most likely for lack of memory" if name == "SIGKILL" else ""
        raise Outage(f"A training process was ended by {name}{hint}. Run it again to resume.")
    if status:
        sys.exit(status)


def local_devices(requested: int | None) -> list[str]:
    import torch

    num_gpus = torch.cuda.device_count()
    if not num_gpus:
        return [str(index) for index in range(requested or 1)]
    if requested and requested > num_gpus:
        raise UserError(f"hardware.num_devices is {requested}, but {num_gpus} GPU(s) are visible.")
    # The launcher overwrites this variable, so it must be handed the user's own choice.
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = chosen.split(",") if chosen else [str(index) for index in range(num_gpus)]
    return devices[: requested or num_gpus]
