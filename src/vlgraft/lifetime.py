"""Makes sure that a stage ends with whatever started it, and lets training end in good order."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

SHELLS = ("sh", "bash", "dash", "zsh", "fish", "ksh")
SECONDS_TO_STOP = 120  # To finish a step and save it.


def end_with_parents(always: bool) -> None:
    """Watches DVC, or the launcher, and each process in between. Never the user's own shell."""
    if not always and "DVC_STAGE" not in os.environ:
        return
    parents = []
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            parents.append(parent)
            command = " ".join(parent.cmdline())
            is_link = "deepspeed.launcher" in command or "-m stages." in command
            if not is_link and parent.name() not in SHELLS:
                break
    threading.Thread(target=_watch, args=[parents], daemon=True).start()


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """SIGTERM and Ctrl-C only set the event. A second Ctrl-C interrupts as usual."""
    requested = threading.Event()

    def note(number: int, _: object) -> None:
        requested.set()
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    before = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield requested
    finally:
        # A second SIGTERM, as the launcher sends, must not cut short a stop that is under way.
        for number, handler in () if requested.is_set() else before.items():
            signal.signal(number, handler)


def leave_at_once() -> None:
    """For a rank whose work is done. Gloo's threads sometimes abort the interpreter's teardown."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _watch(parents: list[psutil.Process]) -> None:
    with suppress(psutil.Error):
        while all(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in parents):
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_STOP)
    os.kill(os.getpid(), signal.SIGKILL)
