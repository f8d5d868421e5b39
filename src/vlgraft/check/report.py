"""`check` for people: counts, lengths, savings, a few rows, and every problem."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from vlgraft.config.training import TrainSettings
from vlgraft.console import printable
from vlgraft.data.encode import RowEncoder
from vlgraft.data.packs import PrefixTree
from vlgraft.data.records import Remark
from vlgraft.data.rows import Row, read_rows
from vlgraft.data.source import Source
from vlgraft.data.steps import plan_dataset
from vlgraft.data.tally import Tally, listed

NUM_EXAMPLES = 3
NUM_MEASURED_STEPS = 50
BAR_WIDTH = 40
LONGEST_STRETCH = 400  # Characters shown of one prompt or answer.
NUM_STRETCHES = 8


def show_report(
    source: Source,
    tally: Tally,
    folder: Path,
    encoder: RowEncoder,
    training: TrainSettings,
    seed: int,
) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

    def section(title: str, body: str | Text) -> None:
        console.print(f"\n{title}", style="bold")
        console.print(body if isinstance(body, Text) else printable(body))

    formats = source.catalog.summary.formats
    if len(formats) > 1:
        formats = {f"{name} ({count:,})": count for name, count in formats.items()}
    facts = {
        "Format": ", ".join(formats) or "none recognised",
        "Rows": f"{source.num_rows:,} read, {len(tally.rejections):,} rejected, "
        f"{tally.counts()['truncated']:,} truncated; {tally.rows:,} to train on",
        "Images": f"{len(tally.images):,} distinct, {encoder.num_image_tokens} tokens each"
        if tally.images
        else "none",
        "Tokens": f"{tally.tokens:,}, of which {tally.targets:,} are supervised",
    }
    console.print(printable(source.name), style="bold")
    console.print("\n".join(f"  {name:<9}{fact}" for name, fact in facts.items()))
    if tally.rows:
        from datasets import load_from_disk

        dataset = load_from_disk(folder)
        saving = _saving(dataset, encoder.num_image_tokens, training, seed)
        console.print(f"  Sharing  prefixes saves {saving:.0%} of the tokens of a step")
        section("Tokens in a row", _histogram(dataset.data["num_tokens"].to_numpy()))
        spread = np.unique(np.linspace(0, len(dataset) - 1, NUM_EXAMPLES).astype(int))
        for row in read_rows(dataset, spread.tolist()):
            section(f"Row {row.source_row}, supervised text in ⟦ ⟧", _highlighted(row, encoder))
    if notes := [*source.catalog.summary.remarks, *tally.notes]:
        section(f"Notes ({len(notes):,})", listed(notes).lstrip("\n"))
    if tally.rejections:
        section(f"Rejected ({len(tally.rejections):,})", _all(tally.rejections))


def _saving(dataset: Any, num_image_tokens: int, training: TrainSettings, seed: int) -> float:
    """Measured on the first steps that training would take."""
    steps = plan_dataset(dataset, training.model_copy(update={"budget": "1 epoch"}), seed)
    shared = alone = 0
    for step in steps[:NUM_MEASURED_STEPS]:
        rows = read_rows(dataset, step)
        shared += PrefixTree(rows, num_image_tokens).num_tokens
        alone += sum(row.num_tokens - len(row.sequences) for row in rows)
    return 1 - shared / alone


def _histogram(lengths: np.ndarray) -> str:
    counts, edges = np.histogram(
        lengths, np.unique(np.linspace(lengths.min(), lengths.max() + 1, 9).astype(int))
    )
    return "\n".join(
        f"  {low:>6,} to {high - 1:<6,} {'█' * -(-BAR_WIDTH * count // counts.max())} {count:,}"
        for low, high, count in zip(edges, edges[1:], counts, strict=False)
    )


def _highlighted(row: Row, encoder: RowEncoder) -> Text:
    text, last = Text("  "), len(row.sequences) - 1
    ends = [x for each in row.answers if each.sequence == last for x in (each.start, each.end)]
    cuts = [0, *(x for x in ends if ends.count(x) == 1)]  # Targets that touch are one stretch.
    for number, (start, end) in enumerate(pairwise(cuts[: NUM_STRETCHES + 1])):
        stretch = printable(encoder.decode(row.sequences[last][start:end]))
        if len(stretch) > LONGEST_STRETCH:
            stretch = f"{stretch[: LONGEST_STRETCH // 2]} … {stretch[-LONGEST_STRETCH // 2 :]}"
        stretch = stretch.replace("\n", "\n  ")
        text.append(
            f"⟦{stretch}⟧" if number % 2 else stretch, "bold green" if number % 2 else "dim"
        )
    return text.append(" …") if len(cuts) > NUM_STRETCHES + 1 else text


def _all(remarks: Sequence[Remark]) -> str:
    return "\n".join(f"  {each}" for each in remarks)
