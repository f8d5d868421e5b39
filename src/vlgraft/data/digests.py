"""Digests of files and images, remembered so that an unchanged file is read only once."""

import hashlib
import os
import sqlite3
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path

import PIL
import xxhash

from vlgraft.console import progress
from vlgraft.data import images
from vlgraft.data.workers import in_workers
from vlgraft.errors import first_line

UNREADABLE = "cannot be read: "  # Starts the reason that stands in place of an image's digest.
FILES_PER_TASK = 256
TABLE = """
create table if not exists digests (kind, path, version, digest, primary key (kind, path))
without rowid
"""
LOOKUP = "select digest from digests where kind = ? and path = ? and version = ?"


def file_digest(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def combined_digest(digests: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest("\n".join(digests).encode())


def code_digest(package: Path) -> str:
    return combined_digest(
        map(file_digest, sorted([*package.rglob("*.py"), *package.rglob("*.j2")]))
    )


def file_version(path: str) -> str:
    """Changes whenever the file does."""
    try:
        info = os.stat(path)  # noqa: PTH116 (a Path would triple the time for each image)
    except (OSError, ValueError):
        return "missing"
    # Unlike the modification time, the change time cannot be put back after an edit.
    return f"{info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"


class DigestCache:
    def __init__(self, cache: Path, num_workers: int | None = None) -> None:
        cache.mkdir(parents=True, exist_ok=True)
        self._path, self._num_workers = cache / "digests.sqlite", num_workers

    def of_files(self, paths: Iterable[str]) -> dict[str, str]:
        versions = {path: file_version(path) for path in paths}
        return self._digests(versions, file_digest, "bytes", "Reading files")

    def of_images(self, versions: Mapping[str, str]) -> dict[str, str]:
        """Each path's pixel digest, or why it has none. Decoding finds files that are cut off."""
        decoder = combined_digest([PIL.__version__, file_digest(images.__file__)])[:8]
        return self._digests(versions, _image_digest, decoder, "Checking images")

    def _digests(
        self, versions: Mapping[str, str], compute: Callable[[str], str], kind: str, label: str
    ) -> dict[str, str]:
        with closing(sqlite3.connect(self._path, timeout=60)) as store:
            store.execute("pragma synchronous = off")  # It is only a cache.
            store.execute(TABLE)
            digests, unknown = {}, []
            for path, version in versions.items():
                if known := store.execute(LOOKUP, (kind, os.fsencode(path), version)).fetchone():
                    digests[path] = known[0]
                else:
                    unknown.append(path)
            starts = range(0, len(unknown), FILES_PER_TASK)
            batches = [unknown[start : start + FILES_PER_TASK] for start in starts]
            results = in_workers(lambda x: [*map(compute, x)], batches, self._num_workers)
            with progress(None, label, "files", len(unknown), delay=1) as bar:
                for batch, result in zip(batches, results, strict=True):
                    digests.update(zip(batch, result, strict=True))
                    with store:  # A failure may be passing, so it is not kept.
                        good = [x for x in batch if not digests[x].startswith(UNREADABLE)]
                        rows = [(kind, os.fsencode(x), versions[x], digests[x]) for x in good]
                        store.executemany("replace into digests values (?, ?, ?, ?)", rows)
                    bar.update(len(batch))
        return digests


def _image_digest(path: str) -> str:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116
            return f"{UNREADABLE}it is not a file"
        return images.pixel_digest(images.load_image(path))
    except Exception as error:  # Pillow's decoders raise all sorts for a damaged file.
        return UNREADABLE + (getattr(error, "strerror", None) or first_line(error))
