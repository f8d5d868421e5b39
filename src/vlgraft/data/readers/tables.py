"""CSV and TSV as spreadsheets and scripts save them: any separator, titles, empty rows."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from vlgraft.data.formats.columns import Columns, names_a_picture, plain_name
from vlgraft.data.limits import MAX_ROW_BYTES
from vlgraft.data.readers.raw import RawRow
from vlgraft.data.records import Remark, UnusableRow
from vlgraft.data.storage.files import is_web
from vlgraft.errors import UserError

SEPARATORS = ",\t;|"
NUM_OPENING_LINES = 30  # The header is among these.
COLUMN_NAME = re.compile(r"([\w-]+( [\w-]+){0,2})?")
CAPTION_NUMBER = re.compile(r"#\d+$")  # Flickr's files have it after the image's name.


class Layout(NamedTuple):
    separator: str
    header: list[str]
    first_line: int  # Of the rows, counted from 0.
    is_padded: bool = False  # A space follows each separator.


def is_table(opening: Sequence[str], columns: Columns) -> bool:
    """Whether a .txt file starts as a table does. Prose may list "text, image" in a sentence."""
    if _bare_captions(opening, ""):
        return True
    layout = _find_layout(opening[:5], columns, SEPARATORS)
    header = layout.header if layout else []
    return columns.score(header) > 1 and all(map(COLUMN_NAME.fullmatch, header))


def _find_layout(opening: Sequence[str], columns: Columns, separators: str) -> Layout | None:
    """The header is the first line with known column names. Those above it are titles."""
    weak = None  # One known name may be a title itself, such as "Text".
    for number, line in enumerate(opening):
        separator = max(separators, key=lambda each: columns.score(_cells(line, each)))
        cells = _cells(line, separator)
        is_padded = len(cells) > 1 and line.count(f"{separator} ") == len(cells) - 1
        layout, score = Layout(separator, cells, number + 1, is_padded), columns.score(cells)
        if score > 1:
            return layout
        if weak and (number > weak.first_line + 1 or line.count('"') % 2):
            break
        titles = (sum(map(bool, _cells(each, separator))) for each in opening[:number])
        if score and not weak and all(width <= 1 for width in titles):
            weak = layout
    return weak


def read_table(lines: Iterator[str], name: str, columns: Columns, is_tsv: bool) -> Iterator[RawRow]:
    csv.field_size_limit(MAX_ROW_BYTES)
    opening = list(islice(lines, NUM_OPENING_LINES))
    if not "".join(opening).strip():
        return
    separators = "\t" * is_tsv + SEPARATORS
    layout = _bare_captions(opening, separators) or _find_layout(opening, columns, separators)
    if layout is None:
        first = next(line for line in opening if line.strip())
        raise UserError(
            f"{name} has no header with columns that fit a format. It starts with "
            f"{first.strip()[:100]!r}. Say which column is which in `columns`."
        )
    names = [plain_name(cell) for cell in layout.header]
    while not names[-1]:
        names.pop()
    for each in names:
        if each and names.count(each) > 1:
            raise UserError(f'{name}, line {layout.first_line} has two columns named "{each}".')

    container = "TSV" if layout.separator == "\t" else "CSV"
    if any(line.strip(f"{separators} \n") for line in opening[: layout.first_line][:-1]):
        reason = f"the lines above its header, on line {layout.first_line}, are skipped"
        yield RawRow(Remark(name, None, reason), 0, container)
    for line, cells in _records(chain(opening[layout.first_line :], lines), layout, name):
        if not any(map(str.strip, cells)) or [cell.strip() for cell in cells] == layout.header:
            continue
        # Spaces around a cell are slips, unless it has several lines and they indent the first.
        cells = [cell if "\n" in cell else cell.strip() for cell in cells]
        fields: object = {key: cell for key, cell in zip(names, cells, strict=False) if key}
        if any(map(str.strip, cells[len(names) :])):
            fields = UnusableRow(
                f"line {line} has more cells than the header. "
                f"Put quotes around text that holds {layout.separator!r}"
            )
        elif layout.first_line == 0 and isinstance(fields, dict) and "image" in fields:
            fields["image"] = CAPTION_NUMBER.sub("", fields["image"])
        yield RawRow(fields, sum(map(len, cells)), container)


def _bare_captions(opening: Sequence[str], separators: str) -> Layout | None:
    """Two columns and no header, as in Conceptual Captions and Flickr."""
    for separator in "\t" + separators:
        cells = _cells(opening[0], separator)
        marks = [is_web(cell) or names_a_picture(CAPTION_NUMBER.sub("", cell)) for cell in cells]
        if sorted(marks) == [False, True]:
            return Layout(separator, ["image" if mark else "caption" for mark in marks], 0)
    return None


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        return [cell.strip() for cell in cells]
    return []


def _records(lines: Iterable[str], layout: Layout, name: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record, with the line that it starts on."""
    lines, put_back, taken = iter(lines), deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while line := put_back.popleft() if put_back else next(lines, ""):
            taken.append(line)
            yield line

    def new_reader() -> Iterator[list[str]]:
        options = {"delimiter": layout.separator, "skipinitialspace": layout.is_padded}
        return csv.reader(feed(), strict=True, **options)  # type: ignore[arg-type]

    reader, number = new_reader(), layout.first_line + 1
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if layout.separator != "\t":
                problem = "a quote is never closed" if "end of data" in str(error) else error
                raise UserError(f"{name}, line {number} is not valid CSV: {problem}.") from None
            cells = ["\t"]
        if cells is None:
            return
        if layout.separator == "\t" and any("\t" in cell for cell in cells):
            # Spreadsheets quote the cells of a TSV and scripts do not. This quote was text.
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader, cells = new_reader(), taken[0].rstrip("\n").split("\t")
        yield number, cells
        number += len(taken)
        taken.clear()
