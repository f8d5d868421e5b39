"""Starts one training process for each device."""

import base64
import json
import os
import subprocess
import sys
import tempfile

from vlgraft.errors import UserError

RENDEZVOUS_VARIABLE = "VLGRAFT_RENDEZVOUS"


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def num_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def become_rank(module: str, num_devices: int | None) -> None:
    """Returns in each process that should train.

    With several devices it has DeepSpeed's launcher run `module` once for each, and exits with
    their status. One device needs no launcher, which saves importing DeepSpeed twice.
    """
    if RENDEZVOUS_VARIABLE in os.environ:
        return
    devices = _devices(num_devices)
    if len(devices) == 1:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        return
    world = base64.urlsafe_b64encode(json.dumps({"localhost": devices}).encode()).decode()
    launcher = [sys.executable, "-m", "deepspeed.launcher.launch", f"--world_info={world}"]
    threads = max(1, (os.cpu_count() or 1) // len(devices))
    with tempfile.TemporaryDirectory() as scratch:
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
        environment[RENDEZVOUS_VARIABLE] = f"{scratch}/ranks"
        command = [*launcher, "--quiet", "--no_local_rank", "--module", module]
        sys.exit(subprocess.run(command, env=environment).returncode)


def _devices(requested: int | None) -> list[str]:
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
