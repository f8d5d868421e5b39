"""Chooses one split's records, tokenizes them, and accounts for every row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vlgraft.config.schema import Settings
from vlgraft.console import progress
from vlgraft.data.encode import RowEncoder
from vlgraft.data.records import Record, Rejection, UnusableRow
from vlgraft.data.rows import Row, write_rows
from vlgraft.data.sources import SourceFile, configured_sources
from vlgraft.data.split import held_out_subjects, subjects
from vlgraft.errors import UserError

ALWAYS_TOLERATED = 2  # A share such as 1% would allow a small file no bad row at all.
NUM_REJECTIONS_SHOWN = 10


@dataclass
class Tally:
    source: Path
    rejections: list[Rejection] = field(default_factory=list)
    rows: int = 0
    tokens: int = 0
    targets: int = 0
    truncated: int = 0
    images: set[str] = field(default_factory=set)
    held_out: int = 0  # Rows of a training source that the test split takes away.
    seen_in_training: int = 0  # Rows of a test source that show a training image.

    def counts(self) -> dict[str, int]:
        numbers = {name: value for name, value in vars(self).items() if isinstance(value, int)}
        return numbers | {"images": len(self.images), "rejected": len(self.rejections)}

    def describe(self) -> str:
        notes = {
            "held out for the test split": self.held_out,
            "truncated": self.truncated,
            "rejected": len(self.rejections),
            "with an image that is also trained on, which inflates scores": self.seen_in_training,
        }
        summary = f"{self.rows:,} rows, {len(self.images):,} images, {self.tokens:,} tokens"
        summary += "".join(f"; {count:,} {note}" for note, count in notes.items() if count)
        return f"{summary}\n{self.describe_rejections()}".strip()

    def describe_rejections(self) -> str:
        shown = self.rejections[:NUM_REJECTIONS_SHOWN]
        lines = [f"  {self.source}, row {each.row}: {each.reason}" for each in shown]
        if len(self.rejections) > len(shown):
            lines.append(f"  and {len(self.rejections) - len(shown)} more")
        return "\n".join(lines)


def prepare_split(
    split: str,
    settings: Settings,
    read: Callable[[str], SourceFile],
    encoder: RowEncoder,
    folder: Path,
) -> Tally:
    """Writes the split's dataset to `folder`. `read` returns the source of a named split."""
    source, records, tally = _select(split, settings, read)

    def encoded() -> Iterator[Row]:
        for record in progress(records, f"Tokenizing {split}", "rows", delay=1):
            try:
                row, truncated = encoder.encode(record, source.images_of(record))
            except UnusableRow as error:
                tally.rejections.append(Rejection(record.row, str(error)))
                continue
            tally.rows += 1
            tally.tokens += row.num_tokens
            tally.targets += row.num_targets
            tally.truncated += truncated
            tally.images.update(image.digest for image in row.images)
            if split != "test":
                answers = [each._replace(question="", reference="") for each in row.answers]
                row = row._replace(answers=answers)
            yield row
        _check_rejections(tally, source, settings.data.max_rejected)
        if not tally.rows:
            raise UserError(
                f"{source.path} leaves no rows for {split}: {tally.held_out} are held out and "
                f"{len(tally.rejections)} are unusable.\n{tally.describe_rejections()}".strip()
            )
        if split == "pretrain" and not tally.images:
            raise UserError(
                f"{source.path} has no images, so the projector has nothing to learn from it. "
                "Set data.pretrain.source to captions, or to null."
            )

    write_rows(encoded(), folder)
    return tally


def _select(
    split: str, settings: Settings, read: Callable[[str], SourceFile]
) -> tuple[SourceFile, list[Record], Tally]:
    sources = configured_sources(settings.data)
    if "test" in sources:
        source = read(split)
        tally = Tally(source.path, list(source.rejections))
        if split == "test":
            training = [read(name) for name in sources if name != "test"]
            seen = {digest for each in training for digest in each.image_digests.values()}
            tally.seen_in_training = sum(
                not seen.isdisjoint(subjects(source, record)) for record in source.records
            )
        return source, source.records, tally

    instructions = read("finetune")
    # Unusable rows are the likelier cause if nothing can be held out, so they are named first.
    _check_rejections(
        Tally(instructions.path, instructions.rejections), instructions, settings.data.max_rejected
    )
    held_out = held_out_subjects(instructions, settings.data.holdout, settings.seed)
    source = read("pretrain") if split == "pretrain" else instructions
    records = [
        record
        for record in source.records
        if held_out.isdisjoint(subjects(source, record)) == (split != "test")
    ]
    if split == "test":  # The fine-tuning split lists the rows that could not be read.
        return source, records, Tally(source.path)
    num_held_out = len(source.records) - len(records)
    return source, records, Tally(source.path, list(source.rejections), held_out=num_held_out)


def _check_rejections(tally: Tally, source: SourceFile, max_share: float) -> None:
    tally.rejections.sort(key=lambda rejection: rejection.row)
    num_rows = len(source.records) + len(source.rejections)
    tolerated = max(max_share * num_rows, ALWAYS_TOLERATED) if max_share else 0
    if len(tally.rejections) > tolerated or not source.records:
        raise UserError(
            f"{len(tally.rejections)} of the {num_rows} rows in {source.path} are unusable. "
            f"Mend them, or raise data.max_rejected.\n{tally.describe_rejections()}"
        )
