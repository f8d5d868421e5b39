"""Decides which files of a folder, a glob or a dataset hold rows."""

import posixpath
import re
from typing import NamedTuple

from vlgraft.data.images import PICTURE_SUFFIXES
from vlgraft.data.records import Remark
from vlgraft.data.storage.files import File, Listing
from vlgraft.errors import UserError

ROW_SUFFIXES = (".arrow", ".csv", ".json", ".jsonl", ".ndjson", ".npy", ".parquet", ".tar", ".tsv")
TEXT_SUFFIXES = (".txt", ".text", ".md")
# What archivers, spreadsheets and `datasets` leave beside the data.
CLUTTER = re.compile(
    r"(?:^|/)(?:\.[^/]|~\$|__MACOSX/)|(?:^|/)(?:(?:readme|licen[cs]e|copying)(?:\.\w+)?"
    r"|state\.json|dataset_(?:dict|infos?)\.json|cache-\w+\.arrow|\d+_stats\.json)$",
    re.IGNORECASE,
)
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
}


class Entry(NamedTuple):
    file: File
    image: str | None = None  # Set if the file is this image's caption.


def suffix_of(location: str) -> str:
    """In lower case, and looking through `.gz`."""
    name = location.lower().removesuffix(".gz")
    return ".tar" if name.endswith(".tgz") else posixpath.splitext(name)[1]


def choose_files(listing: Listing, splits: list[str]) -> tuple[list[Entry], list[Remark]]:
    """The files to read, and why others that might have held rows are left out."""
    files, remarks = listing.files, list[Remark]()
    if listing.folder:
        start = len(listing.folder.rstrip("/")) + 1
        files = [file for file in files if not CLUTTER.search(file.location[start:])]
        files, remarks = _of_split(files, listing.folder, splits)
    elif len(files) == 1:
        return [Entry(files[0])], []

    def having(*suffixes: str) -> list[File]:
        return [file for file in files if suffix_of(file.location) in suffixes]

    tables, texts, pictures = having(*ROW_SUFFIXES), having(".txt"), having(*PICTURE_SUFFIXES)
    metadata = [file for file in tables if _stem(file).lower().rpartition("/")[2] == "metadata"]
    if not metadata and not {*map(_stem, pictures)}.isdisjoint(map(_stem, texts)):
        entries, unpaired = _pairs(pictures, texts, having(".svg"))
        ignored = [Remark(each.location, None, "the captions are in .txt files") for each in tables]
        return entries, remarks + unpaired + ignored

    # WebDataset shards come with tables that repeat their captions.
    shards = {_stem(file) for file in having(".tar")}
    tables = [f for f in tables if _stem(f) not in shards or suffix_of(f.location) == ".tar"]
    chosen = metadata or tables or having(*TEXT_SUFFIXES)
    if not listing.folder and not metadata:  # Whoever writes `**/*.py` means those files.
        chosen = [*tables, *having(*TEXT_SUFFIXES)] or sorted({*files} - {*pictures})
    for file in sorted({*tables, *texts} - {*chosen}):
        remarks.append(Remark(file.location, None, f"the rows are in {chosen[0].location}"))
    return [Entry(file) for file in sorted(chosen)], remarks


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


def _of_split(files: list[File], folder: str, splits: list[str]) -> tuple[list[File], list[Remark]]:
    """A folder with `train.csv` and `test.csv`, or `train/` and `test/`, gives only one of them."""

    def split_of(file: File) -> str | None:
        top, is_folder, _ = file.location[len(folder) :].lstrip("/").lower().partition("/")
        if is_folder and top == "data":  # As on the Hub.
            top, is_folder, _ = _.partition("/")
        words = re.findall("[a-z]+", top if is_folder else posixpath.splitext(top)[0])
        # `train.txt` may as well be the caption of a locomotive.
        is_caption = not is_folder and _stem(file) in picture_stems
        return None if is_caption else next(filter(None, map(SPLIT_WORDS.get, words)), None)

    picture_stems = {_stem(f) for f in files if suffix_of(f.location) in PICTURE_SUFFIXES}
    readable = (*ROW_SUFFIXES, *TEXT_SUFFIXES)
    owners = {file: split_of(file) for file in files if suffix_of(file.location) in readable}
    present = sorted(set(filter(None, owners.values())))
    if len(present) < 2:
        return files, []
    wanted = next((each for split in splits if (each := SPLIT_WORDS.get(split)) in present), None)
    if wanted is None:
        raise UserError(
            f"{folder} has no {splits[0]} split. Set `split` to {' or '.join(present)}."
        )
    kept = [file for file in files if (owners.get(file) or split_of(file)) == wanted]
    reason = f"only its {wanted} split is read, which leaves out {len(files) - len(kept):,} file(s)"
    return kept, [Remark(folder, None, reason)]


def _stem(file: File) -> str:
    return posixpath.splitext(file.location.removesuffix(".gz"))[0]
