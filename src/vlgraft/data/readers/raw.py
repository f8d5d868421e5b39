"""What every reader yields."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from vlgraft.data.limits import MAX_ROW_BYTES
from vlgraft.data.records import Origin, Record
from vlgraft.errors import UserError


class RawRow(NamedTuple):
    # Usually a dictionary or its `JsonText`. Or a `WholeFile`, an `UnusableRow`, or a `Remark`.
    fields: Any
    size: int  # Roughly, in bytes.
    container: str  # The kind of file, as `check` names it.


class JsonText(NamedTuple):
    """A worker decodes this again in less time than it takes to hand it the objects."""

    text: str


class WholeFile(NamedTuple):
    """A file that is one row, of any size. It is read only if it is in the sample."""

    format: str
    read: Callable[[Origin], Iterable[Record]]


def too_large(place: str) -> UserError:
    return UserError(f"{place} has a row of more than {MAX_ROW_BYTES:,} bytes, which is the limit.")
