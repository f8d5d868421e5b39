"""A source's records in one cache file, so that it is parsed once for all stages and runs.

The file holds chunks of records, then an index of them, then the index's offset in 8 bytes.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import xxhash

from vlgraft.data.digests import combined_digest
from vlgraft.data.records import Dialogue, Passage, Record, Remark, TokenPassage

SUBJECT = "S32"  # The type of an array of digests.


class Chunk(NamedTuple):
    """Some records, packed, with what the index needs to know of each."""

    data: bytes
    rows: np.ndarray
    subjects: np.ndarray  # What a record with no image is about. Empty for a rejection.
    image_counts: np.ndarray
    images: list[str]

    @classmethod
    def of(cls, records: list[Record]) -> "Chunk":
        images = [each.images if isinstance(each, Dialogue) else () for each in records]
        return cls(
            msgspec.msgpack.encode(records),
            np.array([each.origin.index for each in records], np.int64),
            np.array([_subject(each) for each in records], SUBJECT),
            np.array([len(each) for each in images], np.int32),
            [image for each in images for image in each],
        )


class Summary(msgspec.Struct):
    stamp: str  # Of the files and the code that the catalog was made from.
    formats: dict[str, int] = {}  # How many rows have each.
    remarks: list[Remark] = []
    columns: list[str] = []  # Those that scores can be broken down by.
    sample: list[int] | None = None  # The rows in use, if the catalog holds others too.


class _Index(msgspec.Struct):
    summary: Summary
    digest: str
    offsets: list[int]  # Where each chunk starts in the file, and where the last one ends.
    starts: list[int]  # Likewise, in records.
    images: list[str]
    arrays: list[bytes]  # As `Catalog` unpacks them.


class Catalog:
    def __init__(self, path: Path) -> None:
        # Held open, so that another process may replace the file meanwhile.
        self._file = path.open("rb")
        end = self._file.seek(-8, os.SEEK_END)
        start = int.from_bytes(self._file.read())
        index = msgspec.msgpack.decode(self._read(start, end), type=_Index)
        self.summary, self.digest, self.images = index.summary, index.digest, index.images
        self.starts, self._offsets = index.starts, index.offsets
        # The first three have an entry for each record. The last has its numbers in `images`.
        types: tuple[Any, ...] = (np.int64, SUBJECT, np.int32, np.int32)
        self.rows, self.subjects, self.image_counts, self.image_numbers = (
            np.frombuffer(data, dtype) for data, dtype in zip(index.arrays, types, strict=True)
        )
        sample = self.summary.sample
        self.in_sample = np.ones(len(self.rows), bool)
        if sample is not None:
            self.in_sample = np.isin(self.rows, sample)

    def records(self, chunk: int) -> list[Record]:
        data = self._read(*self._offsets[chunk : chunk + 2])
        return msgspec.msgpack.decode(data, type=list[Record])

    def _read(self, start: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), max(0, end - start), start)  # Forks share a position.


def write_catalog(file: BinaryIO, chunks: Iterable[Chunk], summary: Summary) -> None:
    """`summary` may be filled in while the chunks are drawn."""
    digest, offsets, starts = xxhash.xxh3_128(), [0], [0]
    arrays = [bytearray() for _ in range(4)]
    numbers: dict[str, int] = {}
    for chunk in chunks:
        file.write(chunk.data)
        digest.update(chunk.data)
        offsets.append(offsets[-1] + len(chunk.data))
        starts.append(starts[-1] + len(chunk.rows))
        images = np.array([numbers.setdefault(x, len(numbers)) for x in chunk.images], np.int32)
        parts = (chunk.rows, chunk.subjects, chunk.image_counts, images)
        for array, part in zip(arrays, parts, strict=True):
            array += part.tobytes()
    digest.update(msgspec.msgpack.encode([summary.remarks, summary.sample]))
    index = _Index(summary, digest.hexdigest(), offsets, starts, list(numbers), arrays)  # type: ignore[arg-type]
    file.write(msgspec.msgpack.encode(index))
    file.write(offsets[-1].to_bytes(8))


def _subject(record: Record) -> str:
    if isinstance(record, Dialogue) and not record.images:
        return combined_digest(turn.text for turn in record.turns if turn.role == "user")
    if isinstance(record, Passage):
        return combined_digest([record.text])
    return record.digest if isinstance(record, TokenPassage) else ""
