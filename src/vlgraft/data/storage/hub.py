"""The files of a Hub dataset, at one commit. They are read as any other files are."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from huggingface_hub import HfApi, HfFileSystem, hf_hub_download
from huggingface_hub.errors import (
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from vlgraft.data.storage.files import File, Listing, cache_path, is_glob, writing_whole
from vlgraft.errors import UserError, first_line

LOCATION = re.compile(r"(?:hf://datasets/)?([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?")


class Hub:
    def __init__(self, listings: Path) -> None:
        self._listings = listings
        self._fs = HfFileSystem(skip_instance_cache=True)

    def find(self, location: str, subset: str | None, splits: list[str]) -> Listing:
        """`location` is a dataset's id, or `hf://datasets/ID/PATH` for some of its files."""
        repository, revision, pattern = _parse(location)
        memo = cache_path(self._listings, json.dumps([location, subset, splits]).encode())
        commit, names, folder = json.loads(memo.read_text()) if memo.exists() else ("", [], None)
        try:
            newest = str(HfApi().dataset_info(repository, revision=revision).sha)
        except Exception as error:  # Its HTTP client's errors have no common base with its own.
            if not commit or isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
                raise UserError(
                    f"{location} is not a file or a folder, nor a dataset that the Hub will serve "
                    f"({first_line(error)}). A private or gated one needs `hf auth login`."
                ) from None
            newest = commit  # Offline, the last commit seen is used.
        if newest != commit:
            with explaining(location):
                if pattern:
                    names, folder = self._matching(f"hf://datasets/{repository}@{newest}/{pattern}")
                else:
                    names, folder = _files_of_split(repository, newest, subset, splits), None
            with writing_whole(memo) as file:
                file.write(json.dumps([newest, names, folder]).encode())
        return Listing([File(name, newest) for name in names], folder)

    def open(self, file: File) -> BinaryIO:
        with explaining(file.location):
            return self._fs.open(file.location)

    def download(self, file: File) -> Path:
        """Into the Hub's own cache, which other programs share."""
        if path := self.download_if_present(file.location):
            return path
        raise UserError(f"There is nothing at {file.location}.")

    def download_if_present(self, location: str) -> Path | None:
        repository, revision, name = _parse(location)
        with explaining(location), suppress(RemoteEntryNotFoundError):
            return Path(hf_hub_download(repository, name, repo_type="dataset", revision=revision))
        return None

    def _matching(self, pattern: str) -> tuple[list[str], str | None]:
        names = self._fs.glob(pattern) if is_glob(pattern) else self._fs.find(pattern)
        if not names:
            raise UserError(f"There is nothing at {pattern}.")
        folder = pattern.rstrip("/") if not is_glob(pattern) and self._fs.isdir(pattern) else None
        return sorted(f"hf://{name}" for name in names if self._fs.isfile(name)), folder


@contextmanager
def explaining(location: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Cannot fetch {location}: {first_line(error).rstrip('.')}.") from None


def _files_of_split(
    repository: str, commit: str, subset: str | None, splits: list[str]
) -> list[str]:
    """`datasets` knows how a repository's card and file names define its subsets and splits."""
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # Asks another server for facts of no use here.
    subsets = datasets.get_dataset_config_names(repository, revision=commit)
    if subset and subset not in subsets:
        raise UserError(f"{repository} has no subset {subset}. It has {', '.join(subsets)}.")
    try:
        files = datasets.load_dataset_builder(repository, subset, revision=commit).config.data_files
    except ValueError:
        if subset or len(subsets) < 2:
            raise
        raise UserError(f"{repository} needs a `subset`: one of {', '.join(subsets)}.") from None
    for split in splits:
        if split in files:
            return list(files[split])
    raise UserError(f"{repository} has no {splits[0]} split. Set `split` to {' or '.join(files)}.")


def _parse(location: str) -> tuple[str, str | None, str]:
    if not (match := LOCATION.fullmatch(location)):
        raise UserError(f"{location} should look like hf://datasets/OWNER/NAME/PATH.")
    return match[1], match[2] and unquote(match[2]), match[3] or ""
