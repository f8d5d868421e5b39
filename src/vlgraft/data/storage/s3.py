"""Objects on S3, reached with the standard AWS settings."""

import posixpath
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from s3fs import S3FileSystem

from vlgraft.data.storage.files import File, Listing, cache_path, is_glob, writing_whole
from vlgraft.errors import UserError, first_line

BLOCK_BYTES = 8 * 2**20
WORTH_A_LISTING = 16  # With fewer objects wanted from a folder, asking for each is quicker.


class S3:
    def __init__(self, downloads: Path) -> None:
        self._downloads = downloads
        # A shared instance would remember old listings, and so miss new objects.
        self._fs = S3FileSystem(skip_instance_cache=True, default_block_size=BLOCK_BYTES)

    def find(self, location: str) -> Listing:
        with explaining(location):
            if file := self._lookup(location.rstrip("/")):
                return Listing([file])
            search = self._fs.glob if is_glob(location) else self._fs.find
            files = sorted(_files(search(location, detail=True).values()))
            if not files:
                check_bucket(self._fs, location)
                raise UserError(f"There is nothing at {location}.")
        return Listing(files, None if is_glob(location) else location.rstrip("/"))

    def versions(self, locations: Iterable[str]) -> dict[str, File]:
        """Those of the objects that exist."""
        folders = defaultdict(list)
        for location in locations:
            folders[posixpath.dirname(location)].append(location)

        def look(folder: str) -> list[File]:
            with explaining(folder), suppress(FileNotFoundError):
                if len(folders[folder]) < WORTH_A_LISTING:
                    return [file for file in map(self._lookup, folders[folder]) if file]
                return list(_files(self._fs.ls(folder, detail=True)))
            return []

        with ThreadPoolExecutor(16) as pool:
            return {file.location: file for files in pool.map(look, folders) for file in files}

    def open(self, file: File) -> BinaryIO:
        with explaining(file.location):
            stream = self._fs.open(file.location)
            # From here on, s3fs makes every request conditional on this version.
            if _version(stream.details) != file.version:
                raise UserError(f"{file.location} changed while it was read. Run it again.")
        return stream

    def download(self, file: File) -> Path:
        path = cache_path(self._downloads, "\n".join(file).encode())
        # A power cut can leave even a renamed file short.
        if not (path.exists() and file.version.endswith(f" {path.stat().st_size}")):
            with self.open(file) as stream, writing_whole(path) as copy, explaining(file.location):
                shutil.copyfileobj(stream, copy, BLOCK_BYTES)
        return path

    def _lookup(self, location: str) -> File | None:
        with suppress(FileNotFoundError):
            return next(_files([self._fs.info(location)]), None)
        return None


def check_bucket(fs: S3FileSystem, location: str) -> None:
    """s3fs takes a missing bucket for an empty one. This does not."""
    bucket, _, prefix = location.removeprefix("s3://").partition("/")
    fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)


@contextmanager
def explaining(location: str) -> Iterator[None]:
    try:
        yield
    except NoCredentialsError:
        raise UserError(
            f"{location} needs AWS credentials, such as AWS_ACCESS_KEY_ID or AWS_PROFILE."
        ) from None
    except (OSError, BotoCoreError, ClientError) as error:
        code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code", "")
        if code == "NoSuchBucket":
            raise UserError(f"The S3 bucket {_bucket(location)} does not exist.") from None
        if code and isinstance(error, PermissionError):
            raise UserError(
                f"S3 refuses your credentials for {location}: {first_line(error).rstrip('.')}."
            ) from None
        raise UserError(f"Cannot reach {location}: {first_line(error).rstrip('.')}.") from None


def _files(entries: Iterable[dict[str, Any]]) -> Iterator[File]:
    for entry in entries:
        if entry["type"] == "file" and not entry["name"].endswith("/"):
            yield File(f"s3://{entry['name']}", _version(entry))


def _version(entry: dict[str, Any]) -> str:
    return f"{entry['ETag']} {entry['size']}"


def _bucket(location: str) -> str:
    return location.split("/")[2]
