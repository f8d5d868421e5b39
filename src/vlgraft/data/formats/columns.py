"""Finds out which column of a row holds what."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from vlgraft.data.images import PICTURE_SUFFIXES
from vlgraft.data.records import UnusableRow

USUAL_NAMES: dict[str, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation", "dialog", "dialogue", "texts"),
    "system": ("system", "system_prompt", "system_message", "systemprompt", "system_instruction"),
    "question": ("question", "instruction", "prompt", "query", "problem"),
    "context": ("input", "context"),
    "choices": ("choices", "options"),
    "answer": ("answer", "answers", "output", "response", "completion", "solution"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "caption": ("caption", "captions", "sentences"),
    "text": ("text", "content", "document", "txt"),
    "image": (
        "image",
        "images",
        "img",
        "image_path",
        "image_paths",
        "image_file",
        "file_names",
        "jpg",
        "png",
        "webp",
        "image_url",
    ),
    "media": ("video", "videos", "video_path", "audio", "audios", "audio_path"),
}
# These name an image only if their value looks like one. A source file has a `path` too.
FILE_COLUMNS = ("file_name", "filename", "file", "filepath", "file_path", "path", "image_name")
ENOUGH_FOR_A_ROW = {"messages", "answer", "caption", "text"}


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def plain_keys(row: Any) -> dict[str, Any]:
    """Nulls are left out, as a table has them wherever a JSON object would have no key."""
    if not isinstance(row, dict):
        raise UnusableRow("a row or turn is not a JSON object")
    return {plain_name(key): value for key, value in row.items() if not _is_null(value)}


def _is_null(value: Any) -> bool:
    return value is None or (type(value) is float and math.isnan(value))


def names_a_picture(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict):
        first = first.get("bytes") or first.get("path")
    if isinstance(first, bytes):
        return first.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF"))
    return isinstance(first, str) and (
        first.startswith("data:image/") or first[-12:].rstrip().lower().endswith(PICTURE_SUFFIXES)
    )


class Columns:
    def __init__(self, mapping: Mapping[Any, str] | None = None) -> None:
        """`mapping` gives the user's own column for some of the purposes in `USUAL_NAMES`."""
        self.mapped = {purpose: plain_name(name) for purpose, name in (mapping or {}).items()}
        # To name a column is also to choose the format that needs it.
        chosen = self.mapped.keys() & ENOUGH_FOR_A_ROW
        ruled_out = ENOUGH_FOR_A_ROW | {"question", "context"} if chosen else set()
        if "answer" in chosen:
            ruled_out = ENOUGH_FOR_A_ROW
        self._purposes = {
            name: purpose
            for purpose, names in USUAL_NAMES.items()
            if purpose not in self.mapped and purpose not in ruled_out
            for name in names
        } | {name: purpose for purpose, name in self.mapped.items()}

    def score(self, names: Iterable[str]) -> int:
        """How many of these columns have a purpose, or 0 if they are not enough for a row."""
        names = [plain_name(name) for name in names]
        purposes = [self._purposes[name] for name in names if name in self._purposes]
        if ENOUGH_FOR_A_ROW.isdisjoint(purposes):
            return 0
        return len(purposes) + sum(name in FILE_COLUMNS for name in names)

    def by_purpose(self, fields: dict[str, Any]) -> dict[str, tuple[str, Any]]:
        """Each purpose with its column's name and value."""
        found: dict[str, tuple[str, Any]] = {}
        for name, value in fields.items():
            if purpose := self._purposes.get(name):
                if purpose in found:
                    if purpose in ("question", "context", "answer") and self._has_messages(fields):
                        continue
                    name, value = _one_of_two(purpose, found[purpose], (name, value))
                found[purpose] = name, value
        if "image" not in found and "image" not in self.mapped:
            urls = ("url",) if "caption" in found or _is_web_caption(fields) else ()
            for name in (*FILE_COLUMNS, "image_id", *urls):
                if name in fields and (name in urls or names_a_picture(fields[name])):
                    return found | {"image": (name, fields[name])}
        return found

    def _has_messages(self, fields: dict[str, Any]) -> bool:
        return any(self._purposes.get(name) == "messages" and fields[name] for name in fields)


def _is_web_caption(fields: dict[str, Any]) -> bool:
    """LAION's rows have a `url` and a `text`, but so have C4's."""
    url = fields.get("url")
    return isinstance(url, str) and (
        names_a_picture(url.partition("?")[0]) or "width" in fields or "similarity" in fields
    )


def _one_of_two(purpose: str, *columns: tuple[str, Any]) -> tuple[str, Any]:
    first, second = sorted(columns, key=lambda column: USUAL_NAMES[purpose].index(column[0]))
    if first[1] in ("", []):
        return second
    if purpose == "answer" and second[0] == "answers":
        return second
    # An image often stands beside its URL, and raw text beside the tidied.
    if second[1] in ("", [], first[1]) or purpose in ("image", "caption", "text", "media"):
        return first
    raise UnusableRow(
        f'both "{first[0]}" and "{second[0]}" could be its {purpose}. Choose one in `columns`'
    )
