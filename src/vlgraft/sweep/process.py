"""Trials as processes: which devices each gets, and how one is watched and stopped."""

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from vlgraft.config.hardware import Hardware
from vlgraft.errors import SECONDS_BEFORE_RETRIES
from vlgraft.events import Event, following
from vlgraft.reports import DEFER_SUMMARY_VARIABLE
from vlgraft.sweep.worker import Order

LOG = "output.log"


def device_slots(hardware: Hardware) -> list[dict[str, str]]:
    """For each trial that can run at once, the variables that give it its own GPUs."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        listed = subprocess.run(query, capture_output=True, text=True).stdout
    devices, size = (listed or "").replace(",", " ").split(), hardware.num_devices or 1
    starts = () if hardware.hostfile else range(0, len(devices) - size + 1, size)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(devices[x : x + size])} for x in starts] or [{}]


def run_trial(
    folder: Path,
    order: Order,
    variables: Mapping[str, str],
    should_stop: Callable[[Event], bool] = lambda _: False,
    cancelled: threading.Event = threading.Event(),  # noqa: B008 (never set)
) -> str | None:
    """Returns why it failed, if it did. A stopped stage fails, so DVC caches nothing of it."""
    for seconds in (0, *SECONDS_BEFORE_RETRIES):
        if cancelled.wait(seconds):
            return "It was cancelled."
        error = _run_once(folder, order, variables, should_stop, cancelled)
        if not error.get("is_outage"):
            break
    return error.get("error")


def _run_once(
    folder: Path,
    order: Order,
    variables: Mapping[str, str],
    should_stop: Callable[[Event], bool],
    cancelled: threading.Event,
) -> Event:
    errors: list[Event] = []
    started: list[psutil.Popen] = []

    def handle(event: Event) -> None:
        errors.extend([event] if "error" in event else [])
        if should_stop(event):
            _stop_stages(started[0])

    command = [sys.executable, "-m", "vlgraft.sweep.worker", msgspec.json.encode(order).decode()]
    environment = {**os.environ, **variables, DEFER_SUMMARY_VARIABLE: "1"}
    with (folder / LOG).open("a") as log, following(folder, handle):
        # In a group of its own, or Ctrl-C would look like a trial's failure.
        options = {"stdout": log, "stderr": log, "process_group": 0}
        started.append(psutil.Popen(command, cwd=folder, env=environment, **options))
        while (status := started[0].poll()) is None:
            if cancelled.wait(0.1):
                started[0].terminate()  # Its stage then saves a checkpoint and stops.
                started[0].wait()
    return [*errors, {"error": f"It ended with status {status}."}][0] if status else {}


def _stop_stages(worker: psutil.Popen) -> None:
    with suppress(psutil.Error):
        for each in reversed(worker.children(recursive=True)):
            if "stages." in " ".join(each.cmdline()):
                each.kill()
