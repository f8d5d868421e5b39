"""Digests of files and images, remembered so that an unchanged file is read only once."""

import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import PIL
import xxhash
from diskcache import Cache

from vlgraft.console import progress
from vlgraft.data import images
from vlgraft.errors import first_line

UNREADABLE = "cannot be read: "  # Starts the reason that stands in place of an image's digest.
FILES_PER_TRANSACTION = 512


def file_digest(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def combined_digest(digests: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest("\n".join(digests).encode())


class DigestCache:
    def __init__(self, folder: Path) -> None:
        self._cache = Cache(folder, eviction_policy="none")

    def of_files(self, paths: Iterable[str]) -> dict[str, str]:
        return self._digests(paths, file_digest, "bytes", "Reading files")

    def of_images(self, paths: Iterable[str]) -> dict[str, str]:
        """Each image's pixel digest, or why it has none. Decoding finds files that are cut off."""
        decoder = f"pixels {PIL.__version__} {file_digest(images.__file__)}"
        return self._digests(paths, _image_digest, decoder, "Checking images")

    def _digests(
        self, paths: Iterable[str], compute: Callable[[str], str], kind: str, label: str
    ) -> dict[str, str]:
        keys = {path: _identity(path, kind) for path in dict.fromkeys(paths)}
        digests = {path: self._cache.get(key) for path, key in keys.items()}
        unknown = [path for path, digest in digests.items() if digest is None]
        with (
            ThreadPoolExecutor(os.cpu_count()) as pool,
            progress(None, label, "files", len(unknown), delay=1) as bar,
        ):
            for start in range(0, len(unknown), FILES_PER_TRANSACTION):
                batch = unknown[start : start + FILES_PER_TRANSACTION]
                digests.update(zip(batch, pool.map(compute, batch), strict=True))
                with self._cache.transact():
                    for path in batch:
                        if not digests[path].startswith(UNREADABLE):  # A failure may be passing.
                            self._cache.set(keys[path], digests[path])
                bar.update(len(batch))
        return digests


def _identity(path: str, kind: str) -> str:
    try:
        stat = Path(path).stat()
    except (OSError, ValueError):
        return "missing"
    # Unlike the modification time, the change time cannot be put back after an edit.
    return f"{kind} {path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _image_digest(path: str) -> str:
    try:
        return images.pixel_digest(images.load_image(path))
    except Exception as error:  # Pillow's decoders raise all sorts for a damaged file.
        return UNREADABLE + (getattr(error, "strerror", None) or first_line(error))
