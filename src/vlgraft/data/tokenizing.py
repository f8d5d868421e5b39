"""Tokenizes a source's chosen records in workers. `prepare` and `check` both draw on this."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import msgspec
import numpy as np
from msgspec.structs import replace

from vlgraft.config.schema import Settings
from vlgraft.console import progress
from vlgraft.data.encode import Encoded, RowEncoder
from vlgraft.data.exchanges import with_context_targets
from vlgraft.data.records import Origin
from vlgraft.data.rows import Row
from vlgraft.data.source import Selection, Source
from vlgraft.data.tally import TRUNCATED, Tally
from vlgraft.data.windows import windows
from vlgraft.data.workers import in_workers


def tokenize(
    source: Source,
    chosen: np.ndarray,
    encoder: RowEncoder,
    settings: Settings,
    tally: Tally,
    with_texts: bool = False,
    on_all_text: bool = False,
) -> Iterator[tuple[Origin, Row | str]]:
    """In order, every row that the chosen records make, or why one makes none."""

    def work(selection: Selection) -> list[Encoded]:
        return encoder.encode_all(source.load(selection), with_texts)

    chunks = in_workers(work, source.selections(chosen), settings.hardware.num_workers)
    label, total = f"Tokenizing {source.name}", int(chosen.sum())
    outcomes = progress(chain.from_iterable(chunks), label, "rows", total, delay=1)
    for origin, ids, run in _runs(outcomes):
        if ids:
            passages = (each.result for each in run)
            cut = windows(passages, origin.index, encoder.max_length, settings.data.overlap)  # type: ignore[arg-type]
            record = msgspec.msgpack.encode(origin) if with_texts else b""
            yield from ((origin, tally.add(replace(row, record=record))) for row in cut)
            continue
        for each in run:
            if isinstance(result := each.result, Row):
                if each.is_truncated:
                    tally.note(origin, TRUNCATED)
                yield origin, tally.add(with_context_targets(result) if on_all_text else result)
            elif isinstance(result, str):
                tally.reject(origin, result)
                yield origin, result


def _runs(outcomes: Iterable[Encoded]) -> Iterator[tuple[Origin, bool, Iterator[Encoded]]]:
    """Groups a row's outcomes, and says if they are passages. One that is held out leaves a gap."""

    def key(numbered: tuple[int, Encoded]) -> tuple[Origin, int | None]:
        place, outcome = numbered
        return outcome.origin, place - outcome.passage if type(outcome.result) is bytes else None

    for (origin, offset), run in groupby(enumerate(outcomes), key):
        yield origin, offset is not None, (outcome for _, outcome in run)
