"""Reads a source: finds its files, catalogs their rows, and checks their images."""

import json
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from vlgraft.config.data import SourceSettings
from vlgraft.config.evaluation import is_for_testing, settings_key
from vlgraft.config.schema import Settings
from vlgraft.data.catalog import Catalog, Summary, write_catalog
from vlgraft.data.digests import UNREADABLE, DigestCache, code_digest, combined_digest, file_version
from vlgraft.data.readers.folders import ROW_SUFFIXES, TEXT_SUFFIXES, choose_files, suffix_of
from vlgraft.data.records import ImageFile
from vlgraft.data.scan import Scan
from vlgraft.data.source import Source
from vlgraft.data.storage.files import (
    Listing,
    cache_path,
    is_glob,
    is_remote,
    is_web,
    writing_whole,
)
from vlgraft.data.storage.store import NO_SUCH_FILE, URLS_ARE_OFF, Store, is_on_hub
from vlgraft.errors import UserError

NOT_SAMPLED = ImageFile("", UNREADABLE)


class _Reading(msgspec.Struct):
    """What `read` found, kept for the stages that follow."""

    catalog_digest: str
    images: list[ImageFile]
    local_files: list[str]
    local_stamp: str


class SourceReader:
    def __init__(self, settings: Settings, cache: Path) -> None:
        self._settings, self._cache = settings, cache

    def read(self, split: str, settings: SourceSettings) -> Source:
        """Looks at every file and image, and reads only those that it has not read before."""
        folder = settings.images
        if folder and not is_remote(folder) and not Path(folder).expanduser().is_dir():
            raise UserError(f"{settings_key(split)}.images: {folder} is not a folder.")
        store, path = Store(self._cache), self._catalog_path(split, settings)
        splits = ["test", "validation"] if is_for_testing(split) else ["train"]
        splits = [settings.split] if settings.split else splits
        listing = store.find(settings.source, settings.subset, splits)
        entries, remarks = choose_files(listing, splits)
        _check_choice(
            settings, listing, bool(entries), any(listing.folder == x.file for x in remarks)
        )

        names = [f"{entry.file.location} {entry.file.version} {entry.image}" for entry in entries]
        stamp = combined_digest([code_digest(Path(__file__).parent), *names, *map(str, remarks)])
        catalog = _open_catalog(path)
        if catalog is None or catalog.summary.stamp != stamp:
            summary = Summary(stamp, remarks=remarks)
            seed, is_test = self._settings.seed, is_for_testing(split)
            scan = Scan(settings, entries, store, seed, self._cache, is_test)
            with writing_whole(path) as file:
                chunks = scan.chunks(summary, self._settings.hardware.num_workers)
                write_catalog(file, chunks, summary)
            catalog = Catalog(path)
        if not catalog.in_sample.any():
            within = f" in a fraction of {settings.fraction}" if settings.fraction < 1 else ""
            raise UserError(f"{settings_key(split)}.source: {settings.source} has no rows{within}.")

        local = [entry.file for entry in entries if not is_remote(entry.file.location)]
        images, versions = self._images(catalog, store)
        _check_images(split, settings, images)
        versions |= dict(local)
        reading = _Reading(catalog.digest, images, [*versions], combined_digest(versions.values()))
        with writing_whole(path.with_suffix(".images")) as file:
            file.write(msgspec.msgpack.encode(reading))
        return Source(settings, catalog, images)

    def reopen(self, split: str, settings: SourceSettings) -> Source | None:
        """The source as `read` last saw it. None if a local file or image has changed since."""
        path = self._catalog_path(split, settings)
        with suppress(OSError, msgspec.DecodeError):
            data = path.with_suffix(".images").read_bytes()
            reading, catalog = msgspec.msgpack.decode(data, type=_Reading), Catalog(path)
            stamp = combined_digest(map(file_version, reading.local_files))
            if (stamp, catalog.digest) == (reading.local_stamp, reading.catalog_digest):
                return Source(settings, catalog, reading.images)
        return None

    def _catalog_path(self, split: str, settings: SourceSettings) -> Path:
        is_sampled = settings.limit or settings.fraction < 1
        options = settings.model_dump(exclude={"weight", "loss_on"})
        key = [options, is_for_testing(split), self._settings.seed if is_sampled else None]
        return cache_path(self._cache / "catalogs", json.dumps(key, sort_keys=True).encode())

    def _images(self, catalog: Catalog, store: Store) -> tuple[list[ImageFile], dict[str, str]]:
        """Each image of the sample, fetched and decoded once, and the versions of local files."""
        sampled = catalog.image_numbers[np.repeat(catalog.in_sample, catalog.image_counts)]
        wanted = {number: catalog.images[number] for number in np.unique(sampled).tolist()}
        remote = {number: name for number, name in wanted.items() if is_remote(name)}
        images = [NOT_SAMPLED] * len(catalog.images)
        copies = store.fetch_images(list(remote.values()), self._settings.data.fetch_urls)
        for number, copy in zip(remote, copies, strict=True):
            if isinstance(copy, Path):
                wanted[number] = str(copy)
            else:
                images[number] = ImageFile(_shown(wanted.pop(number)), UNREADABLE + copy)
        versions = {path: file_version(path) for path in wanted.values()}
        digests = DigestCache(self._cache, self._settings.hardware.num_workers).of_images(versions)
        for number, path in wanted.items():
            is_bad = digests[path].startswith(UNREADABLE)
            images[number] = ImageFile(
                _shown(catalog.images[number]) if is_bad else path, digests[path]
            )
        return images, versions


def _open_catalog(path: Path) -> Catalog | None:
    with suppress(OSError, OverflowError, msgspec.DecodeError):
        return Catalog(path)
    return None


def _shown(location: str) -> str:
    """A URL's query may hold a secret."""
    return location.partition("?")[0] if is_web(location) else location


def _check_choice(
    settings: SourceSettings, listing: Listing, has_entries: bool, has_splits: bool
) -> None:
    name, known = settings.source, (*ROW_SUFFIXES, *TEXT_SUFFIXES)
    if settings.split and not has_splits and not (is_on_hub(name) and "://" not in name):
        raise UserError(f"{name} has no splits, so `split` cannot be {settings.split}.")
    is_one_file = len(listing.files) == 1 and not listing.folder and not is_glob(name)
    if is_one_file and suffix_of(listing.files[0].location) not in known:
        raise UserError(f"{name} is not a kind of file that holds rows: {', '.join(known)}.")
    if not has_entries:
        raise UserError(f"{name} has no rows: no data files, and no images with .txt captions.")


def _check_images(split: str, settings: SourceSettings, images: list[ImageFile]) -> None:
    sampled = [image for image in images if image is not NOT_SAMPLED]
    reasons = {image.digest for image in sampled}
    if reasons == {UNREADABLE + NO_SUCH_FILE}:
        raise UserError(
            f"None of the images in {settings.source} exist, starting with {sampled[0].path}. "
            f"Set {settings_key(split)}.images to the folder that their paths start from."
        )
    if reasons == {UNREADABLE + URLS_ARE_OFF}:
        raise UserError(
            f"The images in {settings.source} are URLs, starting with {sampled[0].path}. "
            "Set data.fetch_urls to true to download them."
        )
