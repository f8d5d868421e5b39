"""A conversation as every reader returns it, whatever the file looked like."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

IMAGE_PLACEHOLDER = "<image>"

Role = Literal["system", "user", "assistant"]


class Turn(NamedTuple):
    role: Role
    # The text around the turn's images: n images stand between n + 1 parts. Nothing inside a
    # part has any special meaning.
    parts: tuple[str, ...]

    @property
    def text(self) -> str:
        return IMAGE_PLACEHOLDER.join(self.parts)


class ImageFile(NamedTuple):
    path: str
    digest: str  # Of the decoded pixels, so one picture has one digest under any name.


@dataclass(frozen=True, slots=True)
class Record:
    row: int  # Place in the source, counted from 0.
    turns: tuple[Turn, ...]
    image_paths: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Rejection:
    row: int
    reason: str


class UnusableRow(Exception):
    """Raised while one row is handled, and caught to make its `Rejection`."""
