"""One way to find, open and copy files, wherever they are."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from vlgraft.console import progress
from vlgraft.data.storage.files import File, Listing, is_remote, is_web
from vlgraft.data.storage.local import find_local
from vlgraft.errors import UserError

DATASET_ID = re.compile(r"([\w-][\w.-]*)/[\w.-]+(@[^/]+)?")
DATA_FILE = re.compile(r".*\.(arrow|csv|gz|jsonl?|npy|parquet|tar|tsv|txt)", re.IGNORECASE)
NUM_CONNECTIONS = 16
NO_SUCH_FILE = "No such file or directory"
URLS_ARE_OFF = "it is a URL, and data.fetch_urls is false"


def is_on_hub(location: str) -> bool:
    """`data/train` is taken for a local path, even a missing one, if `data` exists."""
    match = DATASET_ID.fullmatch(location)
    is_id = match and not Path(match[1]).exists() and not DATA_FILE.fullmatch(location)
    return bool(is_id) or location.startswith("hf://")


class Store:
    """Sees the state of remote files afresh, so make one for each reading of a source."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache

    def find(self, location: str, subset: str | None, splits: list[str]) -> Listing:
        if is_on_hub(location):
            return self._hub.find(location, subset, splits)
        if subset:
            raise UserError(f"{location} is not a Hub dataset, so it has no subset {subset}.")
        return (
            self._remote(location).find(location) if is_remote(location) else find_local(location)
        )

    def open(self, file: File, streamed: bool = False) -> BinaryIO:
        """A remote file is first copied to the cache, unless it is `streamed`."""
        if streamed and is_remote(file.location):
            return self._remote(file.location).open(file)
        return self.local_copy(file).open("rb")

    def local_copy(self, file: File) -> Path:
        if is_remote(file.location):
            return self._remote(file.location).download(file)
        return Path(file.location)

    def download_all(self, files: Sequence[File]) -> None:
        remote = [file for file in files if is_remote(file.location)]
        for _ in self._in_parallel(self.local_copy, remote, "files"):
            pass

    def fetch_images(self, locations: Sequence[str], fetch_urls: bool) -> list[Path | str]:
        """A local copy of each remote image, or why there is none."""
        on_s3 = [location for location in locations if location.startswith("s3://")]
        objects = self._s3.versions(on_s3) if on_s3 else {}

        def fetch(location: str) -> Path | str:
            if is_web(location):
                return self._fetch_url(location) if fetch_urls else URLS_ARE_OFF
            if location.startswith("hf://"):
                return self._hub.download_if_present(location) or NO_SUCH_FILE
            return self._s3.download(objects[location]) if location in objects else NO_SUCH_FILE

        return list(self._in_parallel(fetch, locations, "images"))

    def _fetch_url(self, url: str) -> Path | str:
        from vlgraft.data.storage.web import download_url

        try:
            return download_url(url, self._cache / "downloads")
        except OSError as error:
            if error.errno:  # Our own disk is at fault, and not the URL.
                raise
            return str(error)

    def _in_parallel(
        self, function: Callable[[Any], Any], items: Sequence[Any], unit: str
    ) -> Iterator[Any]:
        with (
            ThreadPoolExecutor(NUM_CONNECTIONS) as pool,
            progress(None, "Downloading", unit, len(items), delay=1) as bar,
        ):
            for start in range(0, len(items), 1024):  # A future for each would take gigabytes.
                for result in pool.map(function, items[start : start + 1024]):
                    bar.update()
                    yield result

    def _remote(self, location: str) -> Any:
        if not location.startswith(("s3://", "hf://")):
            raise UserError(f"{location} is not on disk, on S3 or on the Hub. Download it first.")
        return self._s3 if location.startswith("s3://") else self._hub

    @cached_property
    def _s3(self) -> Any:
        from vlgraft.data.storage.s3 import S3

        return S3(self._cache / "downloads")

    @cached_property
    def _hub(self) -> Any:
        from vlgraft.data.storage.hub import Hub

        return Hub(self._cache / "hub")
