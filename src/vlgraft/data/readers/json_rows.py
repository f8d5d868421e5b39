"""JSON arrays and JSON Lines, both read a block at a time, and objects that wrap their rows."""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any, TextIO

from vlgraft.data.formats.columns import Columns
from vlgraft.data.formats.messages import is_message
from vlgraft.data.formats.values import DECODER
from vlgraft.data.limits import MAX_NESTING, MAX_ROW_BYTES, MAX_WRAPPER_BYTES
from vlgraft.data.readers.raw import JsonText, RawRow, too_large
from vlgraft.errors import UserError

BLOCK = 2**20
NOT_SPACE = re.compile(r"[^ \t\r\n]")
WRAPPED_IN = ("annotations", "data", "rows", "examples", "items", "instances", "questions")


def read_json(text: TextIO, name: str, columns: Columns) -> Iterator[RawRow]:
    scanner = _Scanner(text, name)
    if scanner.peek() == "{":
        first, spelling = scanner.value(MAX_WRAPPER_BYTES)
        size = len(spelling)
        if not scanner.peek() and not columns.score(first) and (rows := _unwrapped(first)):
            container = "COCO JSON" if "annotations" in first else "JSON"
            yield from (RawRow(row, size // len(rows), container) for row in rows)
            return
        if size > MAX_ROW_BYTES:
            raise too_large(f"{name}, line 1")
        yield RawRow(first, size, "JSON Lines")
    while start := scanner.peek():
        if start != "[":
            yield _row(scanner.value()[1], "JSON Lines")
            continue
        # An array holds rows, unless it holds messages: then it is one row.
        messages: list[Any] = []
        total = 0
        for number, (value, spelling) in enumerate(scanner.elements()):
            if messages or (number == 0 and is_message(value)):
                messages.append(value)
                if (total := total + len(spelling)) > MAX_ROW_BYTES:
                    raise too_large(scanner.place())
            else:
                yield _row(spelling, "JSON")
        if messages:
            yield RawRow(messages, total, "JSON Lines")


def _row(spelling: str, container: str) -> RawRow:
    return RawRow(JsonText(spelling), len(spelling), container)


def _unwrapped(document: dict[str, Any]) -> list[Any]:
    def objects(key: str) -> list[Any]:
        rows = document.get(key)
        is_table = isinstance(rows, list) and all(isinstance(row, dict) for row in rows)
        return rows if is_table else []  # type: ignore[return-value]

    rows = next(filter(None, map(objects, WRAPPED_IN)), [])
    if not rows:  # Karpathy's splits of COCO and Flickr.
        return [
            row | {"image": posixpath.join(str(row.get("filepath", "")), str(row.get("filename")))}
            for row in objects("images")
            if "sentences" in row
        ]
    if files := {str(each.get("id")): each.get("file_name") for each in objects("images")}:
        return [{"image": files.get(str(row.get("image_id")))} | row for row in rows]
    return rows


class _Scanner:
    """The standard decoder on a sliding buffer. Unlike streaming parsers, it can name a line."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._position = "", 0
        self._lines_before = self._columns_before = 0

    def peek(self) -> str:
        """Moves to the next character that is not white space. Empty at the end of the file."""
        while not (match := NOT_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read(BLOCK):
                return ""
        self._position = match.start()
        return match[0]

    def elements(self) -> Iterator[tuple[Any, str]]:
        self._position += 1
        if self.peek() != "]":
            yield self.value()
            while self.peek() == ",":
                self._position += 1
                self.peek()
                yield self.value()
        if (found := self.peek()) != "]":
            problem = "Expecting ',' or ']'" if found else "The file ends inside the array"
            raise self._malformed(self._position, problem)
        self._position += 1

    def value(self, limit: int = MAX_ROW_BYTES) -> tuple[Any, str]:
        """The next value and its text."""
        while True:
            size = len(self._buffer) - self._position
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                near_end = len(self._buffer) - error.pos < 16
                is_cut = near_end or error.msg.startswith("Unterminated string")
                if is_cut and size > limit:
                    raise too_large(self.place()) from None
                if not (is_cut and self._read(min(3 * size, limit - size) + BLOCK)):
                    raise self._malformed(error.pos, error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise self._too_deep() from None
            else:
                break
        start = self._position
        if end - start > limit:
            raise too_large(self.place())
        brackets = self._buffer.count("[", start, end) + self._buffer.count("{", start, end)
        if brackets > MAX_NESTING and nesting(value) > MAX_NESTING:
            raise self._too_deep()
        self._position = end
        return value, self._buffer[start:end]

    def place(self) -> str:
        return f"{self._name}, line {self._line(self._position)}"

    def _read(self, size: int) -> bool:
        if block := self._text.read(size):
            self._columns_before = self._column(self._position) - 1
            self._lines_before = self._line(self._position) - 1
            self._buffer, self._position = self._buffer[self._position :] + block, 0
        return bool(block)

    def _line(self, position: int) -> int:
        return self._lines_before + self._buffer.count("\n", 0, position) + 1

    def _column(self, position: int) -> int:
        line_end = self._buffer.rfind("\n", 0, position)
        return position - line_end + (self._columns_before if line_end < 0 else 0)

    def _malformed(self, position: int, problem: str) -> UserError:
        line, first = self._line(position), self._line(self._position)
        # A line that was cut short shows only on the next.
        row = f", in the row that starts on line {first}" if first != line else ""
        place = f"{self._name}, line {line}, column {self._column(position)}"
        return UserError(f"{place} is not valid JSON: {problem}{row}.")

    def _too_deep(self) -> UserError:
        return UserError(f"{self.place()} is nested too deeply: the limit is {MAX_NESTING} levels.")


def nesting(value: Any) -> int:
    level, depth = [value], 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [item for each in level for item in (each.values() if type(each) is dict else each)]
        depth += 1
    return depth
