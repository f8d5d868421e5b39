"""Names one pass through the pipeline, so that the MLflow runs of its stages find their parent."""

import time
import uuid
from contextlib import suppress
from typing import NamedTuple

from vlgraft import paths


class Attempt(NamedTuple):
    key: str
    started: float


def begin_attempt() -> None:
    paths.ATTEMPT.parent.mkdir(parents=True, exist_ok=True)
    paths.ATTEMPT.write_text(uuid.uuid4().hex)


def current_attempt() -> Attempt:
    with suppress(FileNotFoundError):
        return Attempt(paths.ATTEMPT.read_text(), paths.ATTEMPT.stat().st_mtime)
    return Attempt(uuid.uuid4().hex, time.time())
