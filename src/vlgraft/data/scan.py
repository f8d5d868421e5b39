"""Streams a source's files into chunks of records: read, sample, then parse in workers."""

import posixpath
import random
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from vlgraft.config.data import SourceSettings
from vlgraft.console import progress
from vlgraft.data.catalog import Chunk, Summary
from vlgraft.data.digests import combined_digest
from vlgraft.data.formats.columns import Columns, plain_name
from vlgraft.data.formats.labels import row_labels
from vlgraft.data.formats.rows import RowParser
from vlgraft.data.formats.values import DECODER
from vlgraft.data.passages import CHARACTERS
from vlgraft.data.readers.files import FileReader
from vlgraft.data.readers.folders import Entry
from vlgraft.data.readers.raw import JsonText, RawRow, WholeFile
from vlgraft.data.records import (
    Dialogue,
    Origin,
    Passage,
    Record,
    Rejection,
    Remark,
    TokenPassage,
    UnusableRow,
)
from vlgraft.data.sampling import Sampler
from vlgraft.data.storage.files import is_remote
from vlgraft.data.storage.store import Store
from vlgraft.data.workers import in_workers
from vlgraft.errors import UserError

ROWS_PER_CHUNK = 2000
BYTES_PER_CHUNK = 2**21

# With a limit, a remote source is read from several files at once, and only this far.
NUM_STREAMS = 8
STREAMED_ROWS_PER_KEPT = 4
LEAST_STREAMED_BYTES = 32 * 2**20

Item = tuple[Origin, Any, str]  # With a row's fields or a passage, and the kind of its file.


class Parsed(NamedTuple):
    chunk: Chunk
    formats: Counter[str]
    columns: set[str]
    labelled: set[str]  # The columns that hold labels.
    prompts: list[tuple[int, str]]  # A row, and a digest of its images and what it asks.


class Scan:
    def __init__(
        self,
        settings: SourceSettings,
        entries: list[Entry],
        store: Store,
        seed: int,
        cache: Path,
        is_test: bool,
    ) -> None:
        self._settings, self._entries, self._store = settings, entries, store
        self._columns = Columns(settings.columns)
        self._parser = RowParser(self._columns, settings.prompt, cache)
        self._sampler = Sampler(settings.fraction, settings.limit, seed)
        self._streamed = bool(settings.limit) and is_remote(entries[0].file.location)
        if self._streamed:
            self._entries = random.Random(seed).sample(entries, len(entries))
        # An image's captions are one question's references, so a sample must have all or none.
        is_sampled = bool(settings.limit) or settings.fraction < 1
        self._completes = is_test and is_sampled and not self._streamed
        self._admitted: list[int] = []
        images = settings.images
        self._images = images if not images or is_remote(images) else str(Path(images).expanduser())

    def chunks(self, summary: Summary, num_workers: int | None) -> Iterator[Chunk]:
        """Also fills in the summary."""
        if not self._streamed:
            self._store.download_all([entry.file for entry in self._entries])
        formats, columns, labelled = Counter[str](), set[str](), set[str]()
        prompts: list[tuple[int, str]] = []
        for parsed in in_workers(self._parse, _batched(self._items(summary)), num_workers):
            formats += parsed.formats
            columns |= parsed.columns
            labelled |= parsed.labelled
            prompts += parsed.prompts
            yield parsed.chunk
        summary.columns = sorted(labelled)
        summary.formats = dict(formats.most_common())
        summary.sample = self._sampler.reservoir if self._settings.limit else None
        if self._completes:
            drawn = set(summary.sample or self._admitted)
            asked = {prompt for row, prompt in prompts if row in drawn}
            summary.sample = sorted(drawn | {row for row, prompt in prompts if prompt in asked})
        for purpose, name in self._columns.mapped.items():
            if name not in columns:
                found = ", ".join(sorted(columns)[:20]) or "none"
                raise UserError(
                    f'{self._settings.source} has no column "{name}" to be its {purpose}. '
                    f"It has {found}."
                )

    def _items(self, summary: Summary) -> Iterator[tuple[Item, int]]:
        """The sampled rows, each with its size."""
        reader = FileReader(self._store, self._columns, self._streamed)

        def numbered(entry: Entry) -> Iterator[tuple[str, int, RawRow]]:
            numbers = count()
            for row in reader.rows(entry):
                if isinstance(row.fields, Remark):
                    summary.remarks.append(row.fields)
                else:
                    yield entry.file.location, next(numbers), row

        files = map(numbered, self._entries)
        width = NUM_STREAMS if self._streamed else 1
        enough = STREAMED_ROWS_PER_KEPT * (self._settings.limit or 0)
        num_bytes = 0
        with (
            closing(_in_turns(files, width)) as rows,
            progress(rows, f"Reading {self._settings.source}", "rows", delay=1) as bar,
        ):
            for index, (name, row, (fields, size, container)) in enumerate(bar):
                if (is_admitted := self._sampler.admits(index)) and self._completes:
                    self._admitted.append(index)
                if is_admitted or self._completes:
                    origin = Origin(index, name, row)
                    if isinstance(fields, WholeFile):
                        kind = f"{fields.format} in {container}"
                        yield from (((origin, x, kind), CHARACTERS) for x in fields.read(origin))
                    else:
                        yield (origin, fields, container), size
                num_bytes += size
                if (
                    self._streamed
                    and num_bytes >= LEAST_STREAMED_BYTES
                    and self._sampler.num_candidates >= enough
                ):
                    reason = f"it is streamed, and sampled from the first {index + 1:,} rows read"
                    summary.remarks.append(Remark(self._settings.source, None, reason))
                    return

    def _parse(self, items: list[Item]) -> Parsed:
        records: list[Record] = []
        formats, columns = Counter[str](), set[str]()
        file = folder = ""
        for origin, fields, container in items:
            if isinstance(fields, Passage | TokenPassage):
                records.append(fields)
                formats[container] += fields.number == 0
                continue
            if isinstance(fields, JsonText):
                fields = DECODER.decode(fields.text)
            if origin.file != file:
                file, folder = origin.file, self._images or posixpath.dirname(origin.file)
            try:
                if isinstance(fields, UnusableRow):
                    raise fields
                columns.update(fields if isinstance(fields, dict) else ())
                if labels := row_labels(fields):
                    origin = Origin(origin.index, origin.file, origin.row, labels)
                name, parsed = self._parser.parse(fields, origin, folder)
            except UnusableRow as error:
                records.append(Rejection(origin, str(error).encode(errors="replace").decode()))
            else:
                records += parsed
                formats[f"{name} in {container}"] += 1
        labelled = {name for each in records for name, _ in each.origin.columns}
        prompts = [
            (each.origin.index, combined_digest([*each.images, *(x.text for x in each.turns[:-1])]))
            for each in (records if self._completes else ())
            if isinstance(each, Dialogue) and each.images
        ]
        return Parsed(Chunk.of(records), formats, set(map(plain_name, columns)), labelled, prompts)


def _in_turns(files: Iterator[Iterator[Any]], width: int) -> Generator[Any, None, None]:
    """A row from each of `width` open files in turn."""
    active = deque(islice(files, width))
    while active:
        if row := next(active[0], None):
            yield row
            active.rotate(-1)
        else:
            active.popleft()
            active.extend(islice(files, 1))


def _batched(items: Iterable[tuple[Item, int]]) -> Iterator[list[Item]]:
    batch, num_bytes = [], 0
    for item, size in items:
        batch.append(item)
        num_bytes += size
        if len(batch) == ROWS_PER_CHUNK or num_bytes >= BYTES_PER_CHUNK:
            yield batch
            batch, num_bytes = [], 0
    if batch:
        yield batch
