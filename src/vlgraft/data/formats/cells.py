"""Reads the cell that serves a purpose in a row."""

from typing import Any

from vlgraft.data.formats.values import as_list, as_text, unpacked

Found = dict[str, tuple[str, Any]]  # For each purpose, the column's name and value.

PLURALS = ("answers", "captions", "sentences", "images", "image_paths", "file_names")


def cell(found: Found, purpose: str) -> Any:
    """None for an empty cell too."""
    value = found[purpose][1] if purpose in found else None
    return None if value in ("", []) else value


def cell_list(found: Found, purpose: str) -> list[Any]:
    if (value := cell(found, purpose)) is None:
        return []
    # Only a plural says that `[1, 2]` is a list, and not the answer itself.
    return as_list(unpacked(value) if found[purpose][0] in PLURALS else value)


def texts_of(values: list[Any], keys: tuple[str, ...]) -> list[str]:
    """Each value is a text, or an object that has it under one of the keys."""
    texts = (
        as_text(next((each[key] for key in keys if key in each), each))
        if isinstance(each, dict)
        else as_text(each)
        for each in values
        if each is not None
    )
    return [text for text in texts if text.strip()]
