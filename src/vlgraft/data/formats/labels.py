"""A row's columns as short texts, by which its scores can be grouped."""

from typing import Any

from vlgraft.data.formats.columns import plain_name
from vlgraft.data.formats.values import as_text
from vlgraft.data.records import UnusableRow

LONGEST_LABEL = 100
MOST_LISTED = 16


def row_labels(row: Any, prefix: str = "") -> tuple[tuple[str, str], ...]:
    """The keys of an object in a cell become `column.key`, and a short list one label."""
    labels: list[tuple[str, str]] = []
    for key, value in row.items() if isinstance(row, dict) else ():
        name = prefix + plain_name(key)
        if isinstance(value, dict):
            labels += () if prefix else row_labels(value, f"{name}.")
        elif label := _label(value):
            labels.append((name, label))
    return tuple(labels)


def _label(value: Any) -> str:
    values = value if isinstance(value, list) else [value]
    if not 0 < len(values) <= MOST_LISTED or isinstance(values[0], dict) or value != value:
        return ""  # The last is NaN, which tables have for an empty cell.
    try:
        return ", ".join([as_text(each)[:LONGEST_LABEL] for each in values]).strip()
    except UnusableRow:
        return ""
