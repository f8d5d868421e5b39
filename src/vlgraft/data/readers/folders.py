"""Decides which files of a folder, a glob or a dataset hold rows."""

import posixpath
import re
from collections import Counter
from typing import NamedTuple

from vlgraft.data.images import PICTURE_SUFFIXES
from vlgraft.data.readers.splits import of_split
from vlgraft.data.records import Remark
from vlgraft.data.storage.files import File, Listing

ROW_SUFFIXES = (".arrow", ".csv", ".json", ".jsonl", ".ndjson", ".npy", ".parquet", ".tar", ".tsv")
TEXT_SUFFIXES = (".txt", ".text", ".md")
# What archivers, spreadsheets and `datasets` leave beside the data.
CLUTTER = re.compile(
    r"(?:^|/)(?:\.[^/]|~\$|__MACOSX/"
    r"|(?:state\.json|dataset_(?:dict|infos?)\.json|cache-\w+\.arrow|\d+_stats\.json)$)"
)
ABOUT_THE_DATA = ("readme", "license", "licence", "copying")


class Entry(NamedTuple):
    file: File
    image: str | None = None  # Set if the file is this image's caption.


def suffix_of(location: str) -> str:
    """In lower case, and looking through `.gz`."""
    name = location.lower().removesuffix(".gz")
    return ".tar" if name.endswith(".tgz") else posixpath.splitext(name)[1]


def choose_files(listing: Listing, splits: list[str]) -> tuple[list[Entry], list[Remark]]:
    """The files to read, and why others that might have held rows are left out."""
    if len(listing.files) == 1 and not listing.folder:
        return [Entry(listing.files[0])], []
    pictures = _having(listing.files, *PICTURE_SUFFIXES)
    pictured = {*map(_stem, pictures), *(each.location for each in pictures)}
    files, remarks = (
        _of_folder(listing, pictured, splits) if listing.folder else (listing.files, [])
    )
    tables, texts = _having(files, *ROW_SUFFIXES), _having(files, *TEXT_SUFFIXES)
    pictures = _having(files, *PICTURE_SUFFIXES)
    others = sorted({*files} - {*tables, *texts, *pictures})

    metadata = [file for file in tables if _name(file) == "metadata"]
    if not metadata and not pictured.isdisjoint(map(_stem, texts)):
        entries, unpaired = _pairs(pictures, texts, _having(files, ".svg"))
        ignored = [Remark(each.location, None, "the captions are in .txt files") for each in tables]
        return entries, remarks + unpaired + ignored

    # WebDataset shards come with tables that repeat their captions.
    shards = _having(files, ".tar")
    repeated = set(map(_stem, shards))
    tables = [*shards, *(file for file in tables if _stem(file) not in repeated)]
    if listing.folder or metadata:
        chosen = metadata or tables or texts
    else:  # Whoever writes `**/*.py` means those files.
        chosen = [*tables, *texts] or others
    for file in sorted({*tables, *texts} - {*chosen}):
        remarks.append(Remark(file.location, None, f"the rows are in {chosen[0].location}"))
    if chosen is not others:
        counts = Counter(suffix_of(file.location) for file in others)
        for suffix, file in {suffix_of(each.location): each for each in others[::-1]}.items():
            reason = f"its kind of file cannot be read, which leaves out {counts[suffix]:,} in all"
            remarks.append(Remark(file.location, None, reason))
    return [Entry(file) for file in sorted(chosen)], remarks


def _of_folder(
    listing: Listing, pictured: set[str], splits: list[str]
) -> tuple[list[File], list[Remark]]:
    """Less the clutter and the other splits."""
    folder, names = str(listing.folder), {}
    start = len(folder.rstrip("/")) + 1
    for file in listing.files:
        # `license.txt` and `train.txt` may be the captions of a licence and a locomotive.
        if CLUTTER.search(file.location[start:]):
            continue
        if _stem(file) in pictured:
            names[file] = posixpath.dirname(file.location[start:])
        elif _name(file) not in ABOUT_THE_DATA:
            names[file] = _stem(file)[start:]
    kept, remarks = of_split(list(names.values()), folder, splits)
    return [file for file, name in names.items() if name in kept], remarks


def _pairs(
    pictures: list[File], texts: list[File], drawings: list[File]
) -> tuple[list[Entry], list[Remark]]:
    captions = {_stem(file): file for file in texts}
    entries, remarks = [], []
    for picture in pictures:
        # Both `a.txt` and `a.jpg.txt` are in use.
        if caption := captions.get(picture.location) or captions.get(_stem(picture)):
            entries.append(Entry(caption, picture.location))
        else:
            remarks.append(Remark(picture.location, None, "it has no .txt beside it"))
    vector_stems = set(map(_stem, drawings))
    for text in sorted({*texts} - {entry.file for entry in entries}):
        reason = "its image is an SVG" if _stem(text) in vector_stems else "it has no image"
        remarks.append(Remark(text.location, None, reason))
    return entries, remarks


def _having(files: list[File], *suffixes: str) -> list[File]:
    return [file for file in files if suffix_of(file.location) in suffixes]


def _name(file: File) -> str:
    return posixpath.basename(_stem(file)).lower()


def _stem(file: File) -> str:
    return posixpath.splitext(file.location.removesuffix(".gz"))[0]
