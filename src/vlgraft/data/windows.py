"""Cuts documents into windows of context + 1 tokens.

Every token but the first is a target exactly once, the tail included.
"""

from array import array
from collections.abc import Iterable, Iterator

from vlgraft.data.rows import ID_BYTES, Answer, Row


def windows(
    passages: Iterable[bytes], source_row: int, context: int, overlap: int
) -> Iterator[Row]:
    """`passages` are the packed ids of one document. `overlap` tokens of context are repeated."""
    size, stride = (context + 1) * ID_BYTES, (context - overlap) * ID_BYTES
    pending, first_target = bytearray(), 1

    def window() -> Row:
        ids = array("i", pending[:size])
        return Row(source_row, [ids], [Answer(0, first_target, len(ids))], (), len(ids), len(ids))

    for passage in passages:
        pending += passage
        while len(pending) >= size:
            yield window()
            del pending[:stride]
            first_target = overlap + 1
    if len(pending) > first_target * ID_BYTES:
        yield window()
