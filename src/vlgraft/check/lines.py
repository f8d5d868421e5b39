"""`check --json`: one line for each row of the source."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from vlgraft.data.encode import RowEncoder
from vlgraft.data.records import Origin
from vlgraft.data.rows import Row


def print_lines(results: Iterable[tuple[Origin, Row | str]], encoder: RowEncoder) -> None:
    for index, group in groupby(results, lambda each: each[0].index):
        line: dict[str, Any] = {"row": index}
        for _, result in group:  # Several, for a row with many captions or windows.
            if isinstance(result, str):
                line["rejected"] = result
            else:
                line["images"] = len(result.images)
                line.setdefault("supervised", []).extend(_supervised(result, encoder))
        print(json.dumps(line))


def _supervised(row: Row, encoder: RowEncoder) -> Iterator[str]:
    for answer in row.answers:
        sequence = row.sequences[answer.sequence]
        end = answer.end - (sequence[answer.end - 1] in encoder.end_ids)
        # Alone, the first target could lose its leading space.
        before = encoder.decode(sequence[max(0, answer.start - 4) : answer.start])
        text = encoder.decode(sequence[max(0, answer.start - 4) : end])
        alone = not text.startswith(before)
        text = encoder.decode(sequence[answer.start : end]) if alone else text[len(before) :]
        yield encoder.dialogues.without_padding(text) if answer.reference else text
