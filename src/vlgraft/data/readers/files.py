"""Opens a file and hands it to the reader for its kind."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, TextIO

from vlgraft.data.formats.columns import Columns
from vlgraft.data.limits import MAX_ROW_BYTES
from vlgraft.data.passages import text_passages, token_passages
from vlgraft.data.readers.folders import Entry, suffix_of
from vlgraft.data.readers.json_rows import read_json
from vlgraft.data.readers.personas import OPENING, read_personas
from vlgraft.data.readers.raw import RawRow, WholeFile, too_large
from vlgraft.data.readers.tables import NUM_OPENING_LINES, is_table, read_table
from vlgraft.data.readers.webdataset import read_webdataset
from vlgraft.data.records import BLANK, Origin, Record, UnusableRow
from vlgraft.data.storage.files import File
from vlgraft.data.storage.store import Store
from vlgraft.errors import UserError, first_line

COLUMNAR = {".parquet": "Parquet", ".arrow": "Arrow"}
BLOCK = 2**20
TRANSLATION = re.compile(r"^[a-z]{2,3}(?:[_@-]\w+)*\.utf8 ?=.*\n?", re.MULTILINE)


class FileReader:
    def __init__(self, store: Store, columns: Columns, streamed: bool) -> None:
        self._store, self._columns, self._streamed = store, columns, streamed

    def rows(self, entry: Entry) -> Iterator[RawRow]:
        file, name, suffix = entry.file, entry.file.location, suffix_of(entry.file.location)
        if entry.image:
            with self._text(file) as text:
                # Tux Paint and its kin follow a caption with its translations.
                caption = TRANSLATION.sub("", text.read(MAX_ROW_BYTES))
            fields = {"image": entry.image.rpartition("/")[2], "caption": caption}
            yield RawRow(fields, len(caption), "images with .txt files")
        elif suffix == ".npy":
            yield RawRow(WholeFile("token shards", partial(self._tokens, file)), BLOCK, "NumPy")
        elif suffix in COLUMNAR:
            from vlgraft.data.readers.columnar import read_columnar  # pyarrow is slow to import.

            with self._bytes(file) as stream:
                yield from read_columnar(stream, name, COLUMNAR[suffix])
        elif suffix == ".tar":
            with self._bytes(file) as stream:
                yield from read_webdataset(stream, name)
        else:
            with self._text(file) as text:
                if suffix in (".json", ".jsonl", ".ndjson"):
                    yield from read_json(text, name, self._columns)
                elif suffix in (".csv", ".tsv"):
                    yield from read_table(_lines(text, name), name, self._columns, suffix == ".tsv")
                else:
                    yield from self._plain_text(file, text)

    def _plain_text(self, file: File, text: TextIO) -> Iterator[RawRow]:
        """A document, unless it is ConvAI2's or a table that a spreadsheet saved as text."""
        name, start = file.location, text.read(BLOCK // 16)
        opening = start.split("\n", NUM_OPENING_LINES)[:NUM_OPENING_LINES]
        is_txt = suffix_of(name) == ".txt"
        if not start.strip():
            yield RawRow(UnusableRow(BLANK), 0, "text")
        elif is_txt and OPENING.match(start.lstrip()):
            yield from read_personas(_lines(text, name, start), name)
        elif is_txt and is_table(opening, self._columns):
            yield from read_table(_lines(text, name, start), name, self._columns, is_tsv=True)
        else:
            yield RawRow(WholeFile("documents", partial(self._passages, file)), len(start), "text")

    def _passages(self, file: File, origin: Origin) -> Iterator[Record]:
        with self._text(file) as text:
            yield from text_passages(iter(partial(text.read, BLOCK), ""), origin)

    def _tokens(self, file: File, origin: Origin) -> Iterator[Record]:
        return token_passages(self._store.local_copy(file), origin)

    @contextmanager
    def _text(self, file: File) -> Iterator[TextIO]:
        try:
            with self._bytes(file) as stream:
                yield io.TextIOWrapper(stream, encoding="utf-8-sig")
        except UnicodeDecodeError:
            with self._bytes(file) as stream:
                lines = io.TextIOWrapper(stream, encoding="utf-8", errors="replace")
                line = next(n for n, each in enumerate(lines, start=1) if "\ufffd" in each)
            raise UserError(
                f"{file.location}, line {line} is not UTF-8 text. Save the file as UTF-8."
            ) from None

    @contextmanager
    def _bytes(self, file: File) -> Iterator[BinaryIO]:
        try:
            with self._store.open(file, self._streamed) as stream:
                is_zipped = file.location.lower().endswith((".gz", ".tgz"))
                unzipped: Any = gzip.GzipFile(fileobj=stream) if is_zipped else stream
                yield unzipped
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            raise UserError(f"{file.location} cannot be read: {reason.rstrip('.')}.") from None


def _lines(text: TextIO, name: str, already_read: str = "") -> Iterator[str]:
    start = io.StringIO(already_read + text.readline(MAX_ROW_BYTES + 1))
    rest = iter(partial(text.readline, MAX_ROW_BYTES + 1), "")
    for number, line in enumerate(chain(start, rest), start=1):
        if len(line) > MAX_ROW_BYTES:
            raise too_large(f"{name}, line {number}")
        yield line
