"""WebDataset tars, where neighbouring files with one base name make a row."""

import posixpath
import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any, BinaryIO

from vlgraft.data.formats.columns import USUAL_NAMES, plain_name
from vlgraft.data.formats.values import DECODER
from vlgraft.data.images import PICTURE_SUFFIXES
from vlgraft.data.limits import MAX_NESTING, MAX_ROW_BYTES
from vlgraft.data.readers.json_rows import nesting
from vlgraft.data.readers.raw import RawRow, too_large
from vlgraft.data.records import UnusableRow
from vlgraft.errors import UserError, first_line


def read_webdataset(stream: BinaryIO, name: str) -> Iterator[RawRow]:
    try:
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            for key, members in groupby(_members(tar), lambda member: _split(member.name)[0]):
                files, size = {}, 0
                for member in members:
                    if (size := size + member.size) > MAX_ROW_BYTES:
                        raise too_large(f"{name}, at {member.name},")
                    files[_split(member.name)[1]] = tar.extractfile(member).read()  # type: ignore[union-attr]
                yield RawRow(_row(key, files), size, "WebDataset")
            # `tarfile` takes a cut between two files for the end. A real end is blocks of zeros.
            if tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("unexpected end of data")
    except tarfile.TarError as error:
        raise UserError(f"{name} is not a valid tar file: {first_line(error)}.") from None


def _members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]
        if member.isfile() and not posixpath.basename(member.name).startswith("."):
            yield member


def _split(path: str) -> tuple[str, str]:
    folder, name = posixpath.split(path)
    stem, _, suffix = name.partition(".")
    return posixpath.join(folder, stem), suffix.lower()


def _row(key: str, files: dict[str, bytes]) -> dict[str, Any] | UnusableRow:
    suffixes = sorted(files, key=lambda suffix: (len(suffix), suffix))  # 2.jpg before 10.jpg
    images = [files.pop(each) for each in suffixes if f".{each}".endswith(PICTURE_SUFFIXES)]
    row: dict[str, Any] = {}
    try:
        if "json" in files:
            value = DECODER.decode(files.pop("json").decode("utf-8-sig"))
            row = value if isinstance(value, dict) else {"messages": value}
        for suffix in files.keys() & {"txt", "text", "caption", "cls"}:
            text = files[suffix].decode("utf-8-sig").replace("\r\n", "\n")
            row["caption" if images and suffix != "cls" else suffix] = text
    except (ValueError, RecursionError) as error:
        return UnusableRow(f"a file of {key} is not valid UTF-8 or JSON: {first_line(error)}")
    if nesting(row) > MAX_NESTING:
        return UnusableRow(f"{key}.json is nested more than {MAX_NESTING} levels deep")
    if images and not row:
        return UnusableRow(f"{key} has no caption beside it. A tar must be sorted by name")
    if images:  # Any image that the JSON names is one of these.
        row = {k: v for k, v in row.items() if plain_name(k) not in USUAL_NAMES["image"]}
        row["image"] = images
    return row
