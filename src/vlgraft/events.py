"""How stages tell a flow or a sweep what they are doing. DVC stands between them, so by a file."""

import contextvars
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vlgraft import paths

Event = dict[str, Any]
SECONDS_BETWEEN_READS = 0.2


def emit(**event: Any) -> None:
    """Does nothing unless someone follows."""
    if paths.EVENTS.exists():
        with suppress(OSError), paths.EVENTS.open("a") as file:
            file.write(json.dumps(event) + "\n")


@contextmanager
def following(workspace: Path, handle: Callable[[Event], None]) -> Iterator[None]:
    """Calls `handle` on another thread. When the block ends, it has had every event."""
    path, has_ended = workspace.absolute() / paths.EVENTS, threading.Event()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("")

    def read() -> None:
        with path.open() as file:
            pending, is_last = "", False
            while not is_last:
                is_last = has_ended.wait(SECONDS_BETWEEN_READS)
                *lines, pending = (pending + file.read()).split("\n")
                for line in lines:
                    handle(json.loads(line))

    reader = threading.Thread(target=contextvars.copy_context().run, args=[read], daemon=True)
    reader.start()
    try:
        yield
    finally:
        has_ended.set()
        reader.join()
        path.unlink(missing_ok=True)
