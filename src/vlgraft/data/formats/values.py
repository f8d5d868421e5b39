"""Cells as text, lists and JSON, each as it was typed."""

import ast
import datetime
import decimal
import json
import re
from contextlib import suppress
from typing import Any

from vlgraft.data.records import UnusableRow

STRING = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in "'\"")
LIST_OF_STRINGS = re.compile(rf"\s*\[(?:\s*(?:{STRING})\s*+,?)+\]\s*")


class Number(str):
    """A JSON number in its own spelling: the answer 3.10 is not the answer 3.1."""

    __slots__ = ()


# Not strict, because people paste tabs into strings. pandas writes an empty cell as NaN.
DECODER = json.JSONDecoder(
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda name: None if name == "NaN" else Number(name),
    strict=False,
)


def as_text(value: Any) -> str:
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise UnusableRow("it holds half of a Unicode surrogate pair") from None
        if type(value) is str:
            return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Number | int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise UnusableRow("it holds a list or an object instead of text")


def unpacked(value: Any) -> Any:
    """A list or object that was written into one cell, as JSON or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return DECODER.decode(value)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            # NumPy prints a list without commas, which Python would read as one long string.
            if LIST_OF_STRINGS.fullmatch(value):
                return list(map(ast.literal_eval, re.findall(STRING, value)))
            return ast.literal_eval(value)
        raise UnusableRow(f"a cell that starts with {value[:20]!r} is not valid JSON")
    return value


def as_list(value: Any) -> list[Any]:
    """Parquet may store a list of objects as one object of lists."""
    if isinstance(value, dict) and value and all(type(each) is list for each in value.values()):
        return [
            dict(zip(value, cells, strict=False)) for cells in zip(*value.values(), strict=False)
        ]
    return list(value) if isinstance(value, list | tuple) else [value]


def as_json(value: Any) -> str:
    """With numbers as numbers again."""

    def restored(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: restored(item) for key, item in each.items()}
        if isinstance(each, list):
            return list(map(restored, each))
        return json.loads(each) if isinstance(each, Number) else each

    try:
        return as_text(json.dumps(restored(value), ensure_ascii=False, default=as_text))
    except (ValueError, TypeError, RecursionError):
        raise UnusableRow("a tool or a call of one cannot be written as JSON") from None
