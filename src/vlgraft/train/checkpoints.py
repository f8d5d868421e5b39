"""The checkpoints of one run: whole or absent, checked before use, and rotated.

A checkpoint is a bundle, with a `checkpoint.json` and a folder of what else resuming needs. Only
the first rank uses this class.
"""

import json
import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlgraft.config.training import Checkpointing
from vlgraft.console import say
from vlgraft.data.digests import file_digest
from vlgraft.errors import UserError

FORMAT_VERSION = 1
RECORD = "checkpoint.json"
FINISHED = "finished"


class Checkpoints:
    def __init__(self, root: Path, run_name: str, settings: Checkpointing) -> None:
        """`run_name` is the same for two runs only if their settings, data and code are."""
        self.folder, self._settings = root / run_name, settings
        self.folder.mkdir(parents=True, exist_ok=True)
        for leftover in self.folder.glob("*.partial"):
            shutil.rmtree(leftover)
        self._committed, self._mirror = "", None
        if settings.mirror:
            from vlgraft.train.mirror import Mirror  # s3fs is slow to import.

            self._mirror = Mirror(f"{settings.mirror.rstrip('/')}/{run_name}", RECORD)

    def newest(self) -> Path | None:
        """The newest whole one, fetched from the mirror if that has a later one."""
        local = {path.name for path in self.folder.glob("step-*")}
        remote = self._mirror.names(is_needed=not local) if self._mirror else set()
        copies = (self._whole(name, remote) for name in sorted(local | remote, reverse=True))
        return next(filter(None, copies), None)

    def first_whole(self, steps: Sequence[int]) -> tuple[int, Path]:
        """The newest is always whole, so it must be among them."""
        if _name(steps[0]) == self._committed:
            return steps[0], self.folder / self._committed
        remote = self._mirror.names(is_needed=False) if self._mirror else set()
        return next((step, path) for step in steps if (path := self._whole(_name(step), remote)))

    def run_key(self, resumed: Path | None) -> str:
        """Names the MLflow run, which outlives kills and machines."""
        path = self.folder / "run_key"
        if resumed:
            return read_record(resumed)["run_key"]
        if not (path.exists() and path.read_text()):
            path.write_text(uuid.uuid4().hex)
        return path.read_text()

    def new_partial(self) -> Path:
        (path := self.folder / f"{uuid.uuid4().hex}.partial").mkdir()
        return path

    def commit(self, partial: Path, step: int, record: dict[str, Any], best: int | None) -> None:
        """Names the files once they are on the disk. Then drops older ones, but never `best`."""
        files = sorted(path for path in partial.rglob("*") if path.is_file())
        digests = {str(path.relative_to(partial)): file_digest(path) for path in files}
        record = {"format_version": FORMAT_VERSION, "files": digests} | record
        (partial / RECORD).write_text(json.dumps(record))
        for path in [*partial.rglob("*"), partial]:
            _flush(path)
        path = partial.rename(self.folder / _name(step))
        _flush(self.folder)
        self._committed = path.name

        spared = {_name(best)} if best else set()
        if best and self._settings.keep_best:
            (self.folder / "best_step").write_text(_name(best))
        if self._mirror:
            self._mirror.send(path, self.new_partial(), self._settings.keep, spared)
        for old in sorted(self.folder.glob("step-*"))[: -self._settings.keep]:
            if old.name not in spared:
                shutil.rmtree(old.rename(old.with_name(f"{uuid.uuid4().hex}.partial")))

    def close(self, is_finished: bool) -> None:
        if self._mirror:
            self._mirror.wait()
        if is_finished:
            (self.folder / FINISHED).touch()

    def _whole(self, name: str, remote: set[str]) -> Path | None:
        if (path := self.folder / name).exists() and self._is_whole(path, str(path)):
            return path
        if self._mirror and name in remote:
            self._mirror.download(name, partial := self.new_partial())
            if self._is_whole(partial, f"{self._mirror.prefix}/{name}"):
                return partial.rename(path)
            self._mirror.distrust(name)
        return None

    def _is_whole(self, path: Path, label: str) -> bool:
        try:
            files = read_record(path)["files"]
            damaged = next((x for x in files if file_digest(path / x) != files[x]), None)
        except (OSError, ValueError, KeyError) as error:
            damaged = Path(getattr(error, "filename", None) or RECORD).name
        if damaged:
            say(f"The checkpoint {label} is damaged, in {damaged}. Falling back to the one before.")
            shutil.rmtree(path)
        return not damaged


def read_record(checkpoint: Path) -> dict[str, Any]:
    record = json.loads((checkpoint / RECORD).read_text())
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{checkpoint} was written by a newer vlgraft. Upgrade to open it.")
    return record


def remove_finished(root: Path, stage: str) -> None:
    """For the stage after: by then DVC has recorded the result. A best checkpoint stays."""
    for marker in root.glob(f"{stage}-*/{FINISHED}"):
        folder = marker.parent
        if (folder / "best_step").exists() and (
            best := folder / (folder / "best_step").read_text()
        ).exists():
            shutil.rmtree(kept := root / f"{folder.name}-best", ignore_errors=True)
            best.rename(kept)
            say(f"The checkpoint with the least validation loss is {kept}.")
        shutil.rmtree(folder)


def _name(step: int) -> str:
    return f"step-{step:09}"


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
