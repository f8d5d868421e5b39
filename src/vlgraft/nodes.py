"""Training on several nodes that share the workspace. The first of them runs DVC."""

import json
import os
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlgraft import paths
from vlgraft.config.hardware import Hardware
from vlgraft.console import say
from vlgraft.errors import UserError
from vlgraft.launch import run_launcher

LAST_MODULE = "stages.finetune"


def lead_nodes(module: str, hardware: Hardware) -> None:
    hosts = _hosts(hardware)
    address = os.environ.get("MASTER_ADDR") or hosts[0]
    with socket.create_server(("", 0)) as probe:
        port = os.environ.get("MASTER_PORT") or probe.getsockname()[1]
    options = [
        f"--hostfile={hardware.hostfile}",
        f"--master_addr={address}",
        f"--master_port={port}",
    ]
    if hardware.ssh:
        run_launcher("runner", options, module)
        return
    say(f"Waiting for `vlgraft join` on {len(hosts) - 1} more node(s).")
    call = {"id": uuid.uuid4().hex, "module": module, "options": options}

    def announce() -> None:
        # The time tells a live call from one that a killed run left behind.
        (partial := paths.NODES.with_suffix(".partial")).write_text(json.dumps([call, time.time()]))
        partial.replace(paths.NODES)

    try:
        run_launcher(
            "runner", [*options, "--no_ssh", "--node_rank=0"], module, each_second=announce
        )
    finally:
        paths.NODES.unlink(missing_ok=True)


def follow(node_rank: int, hardware: Hardware) -> None:
    """Takes part in each training stage that the first node starts, up to the last."""
    if not hardware.hostfile or hardware.ssh:
        raise UserError("`vlgraft join` needs hardware.hostfile set, and hardware.ssh false.")
    if not 0 < node_rank < len(_hosts(hardware)):
        raise UserError(f"{hardware.hostfile} has no node {node_rank}. Node 0 runs `dvc repro`.")
    say("Waiting for the first node to start a training stage.")
    before, done = _announcement(), set()
    while True:
        time.sleep(0.5)
        now = _announcement()
        if now and now != before and now[0]["id"] not in done:
            call = now[0]
            run_launcher(
                "runner", [*call["options"], "--no_ssh", f"--node_rank={node_rank}"], call["module"]
            )
            if call["module"] == LAST_MODULE:
                return
            done.add(call["id"])


def _announcement() -> Any:
    with suppress(OSError, ValueError):
        return json.loads(paths.NODES.read_text())


def _hosts(hardware: Hardware) -> list[str]:
    path = Path(str(hardware.hostfile))
    if not path.is_file():  # DeepSpeed would train on this node alone.
        raise UserError(f"hardware.hostfile: {path} is not a file.")
    lines = [
        line.split() for line in path.read_text().splitlines() if line.partition("#")[0].strip()
    ]
    slots = {" ".join(words[1:2]) for words in lines}
    if len(slots) != 1 or not slots.pop().removeprefix("slots=").isdecimal():
        raise UserError(f"{path} should have a line `HOST slots=N` for each node, all with one N.")
    return [words[0] for words in lines]
