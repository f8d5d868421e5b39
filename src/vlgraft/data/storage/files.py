"""What all the places that hold files have in common."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash


class File(NamedTuple):
    location: str  # A path or a URL.
    version: str  # Changes whenever the content does.


class Listing(NamedTuple):
    files: list[File]
    folder: str | None = None  # Set if the files are simply all that a folder holds.


def is_remote(location: str) -> bool:
    return "://" in location


def is_web(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def is_glob(location: str) -> bool:
    return any(sign in location for sign in "*?[")


def cache_path(folder: Path, key: bytes) -> Path:
    """Spread over 256 folders, since there may be millions."""
    digest = xxhash.xxh3_128_hexdigest(key)
    return folder / digest[:2] / digest


@contextmanager
def writing_whole(path: Path) -> Iterator[BinaryIO]:
    """The file gets its name only when it is complete, so a crash cannot leave half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some network file systems have no hard links.
        shutil.copyfile(source, target)
