"""What a row becomes, whatever its file looked like."""

from typing import Literal, NamedTuple

from msgspec import Struct

IMAGE_PLACEHOLDER = "<image>"

Role = Literal["system", "user", "assistant", "tool"]


class Compact(Struct, frozen=True, array_like=True, gc=False):
    """Quick to make, store and load, since a source has millions."""


class Origin(Compact, frozen=True):
    index: int  # The row's place in the whole source, counted from 0.
    file: str
    row: int  # Its place in that file.
    columns: tuple[tuple[str, str], ...] = ()  # Names and values, to break scores down by.


class Turn(Compact, frozen=True):
    role: Role
    # The text around the turn's images: n images stand between n + 1 parts. Nothing inside a
    # part has any special meaning.
    parts: tuple[str, ...]
    is_answer: bool = False  # An assistant's turn that is trained on, and not mere context.
    extras: str = ""  # A JSON object of what else the template takes: tool calls, reasoning.

    @property
    def text(self) -> str:
        return IMAGE_PLACEHOLDER.join(self.parts)


class Dialogue(Compact, frozen=True, tag=0):
    origin: Origin
    turns: tuple[Turn, ...]
    images: tuple[str, ...] = ()  # Paths or URLs.
    tools: str = ""  # A JSON list.
    references: tuple[str, ...] = ()  # Every accepted last answer, if there are several.


class Passage(Compact, frozen=True, tag=1):
    """A stretch of a document, so that one of any size can be held out and shared by workers."""

    origin: Origin
    number: int
    text: str
    is_last: bool


class TokenPassage(Compact, frozen=True, tag=2):
    """A stretch of a token shard."""

    origin: Origin
    number: int
    path: str
    digest: str


class Rejection(Compact, frozen=True, tag=3):
    origin: Origin
    reason: str


# A row gives one record, or one for each of its captions or passages.
Record = Dialogue | Passage | TokenPassage | Rejection

BLANK = "it is blank"  # Nothing is lost with such a row, so it never counts against a source.


class Remark(NamedTuple):
    """One line of a report. `row` is None if it is about the whole file."""

    file: str
    row: int | None
    reason: str

    def __str__(self) -> str:
        place = self.file if self.row is None else f"{self.file}, row {self.row}"
        return f"{place}: {self.reason}"


class ImageFile(NamedTuple):
    path: str
    digest: str  # Of the decoded pixels, so one picture has one digest under any name.


class UnusableRow(Exception):
    """Raised while one row is handled, and caught to make its `Rejection`."""
