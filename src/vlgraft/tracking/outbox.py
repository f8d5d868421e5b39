"""What is still to be sent to MLflow: for each run, a journal of events and its files."""

import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from vlgraft import paths
from vlgraft.servers import without_password


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{paths.home() / paths.MLFLOW_STORE}"


def outbox_folder() -> Path:
    """Each server has its own, under a name that gives away no password."""
    address = without_password(os.environ.get("MLFLOW_TRACKING_URI", ""))
    return paths.home() / paths.MLFLOW_OUTBOX / xxhash.xxh3_64_hexdigest(address.encode())


def milliseconds(seconds: float | None = None) -> int:
    return int(1000 * (seconds or time.time()))


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder, self.key = folder, folder.name
        self._events, self._sent = folder / "events.jsonl", folder / "sent"

    def append(self, event: dict[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._events.open("a") as file:
            file.write(f"\n{json.dumps(event)}\n")  # The first line break ends a torn line.

    def close(self, status: str, is_final: bool = True) -> None:
        """Unless it is final, the run may resume."""
        self.append({"status": status, "time": milliseconds(), "is_final": is_final})

    def events(self, start: int = 0) -> list[tuple[dict[str, Any], int]]:
        """Each event from this offset on, with the offset that follows it."""
        if not self._events.exists():
            return []
        events = []
        with self._events.open("rb") as file:
            file.seek(start)
            for line in file:
                start += len(line)
                if line.endswith(b"}\n"):
                    with suppress(ValueError):
                        events.append((json.loads(line), start))
        return events

    def unsent(self) -> list[tuple[dict[str, Any], int]]:
        text = self._sent.read_text() if self._sent.exists() else ""
        return self.events(int(text or 0))  # Sending an event twice does no harm.

    def mark_sent(self, offset: int) -> None:
        self._sent.write_text(str(offset))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def open_journals() -> list[Journal]:
    """Those of runs that have not ended."""
    journals = (Journal(file.parent) for file in outbox_folder().glob("*/events.jsonl"))
    return [each for each in journals if "status" not in each.events()[-1][0]]


def waiting_journals(with_trials: bool = False) -> list[Journal]:
    """Oldest first. Those that trials left behind come last."""
    files = sorted(outbox_folder().glob("*/events.jsonl"), key=lambda path: path.stat().st_mtime)
    for depth in ("*", "*/*/*") if with_trials else ():
        files += paths.TRIALS.glob(
            f"{depth}/{paths.MLFLOW_OUTBOX}/{outbox_folder().name}/*/events.jsonl"
        )
    return [journal for file in files if (journal := Journal(file.parent)).unsent()]
