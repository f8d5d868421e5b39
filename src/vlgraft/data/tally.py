"""The account of every row: how many are used, and what is wrong with the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vlgraft.data.records import BLANK, Origin, Remark
from vlgraft.data.rows import Row
from vlgraft.errors import UserError

ALWAYS_TOLERATED = 2  # A share such as 1% would allow a small file no bad row at all.
NUM_SHOWN = 20
TRUNCATED = "it is longer than the context, and is cut short"
SEEN_IN_TRAINING = "its image is also trained on, which inflates scores"


@dataclass
class Tally:
    rejections: list[Remark] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)  # On rows that are used, and on files.
    rows: int = 0  # As training counts them: each caption and each window is one.
    tokens: int = 0
    targets: int = 0
    images: set[str] = field(default_factory=set)
    held_out: int = 0  # Rows of a training source that the test split takes away.

    def add(self, row: Row) -> Row:
        self.rows += 1
        self.tokens += row.num_tokens
        self.targets += row.num_targets
        self.images.update([image.digest for image in row.images])
        return row

    def reject(self, origin: Origin, reason: str) -> None:
        _append(self.rejections, Remark(origin.file, origin.row, reason))

    def note(self, origin: Origin, reason: str) -> None:
        _append(self.notes, Remark(origin.file, origin.row, reason))

    def counts(self) -> dict[str, int]:
        numbers = {name: value for name, value in vars(self).items() if isinstance(value, int)}
        reasons = [note.reason for note in self.notes]
        return numbers | {
            "images": len(self.images),
            "rejected": len(self.rejections),
            "truncated": reasons.count(TRUNCATED),
            "seen_in_training": reasons.count(SEEN_IN_TRAINING),
        }

    def summary(self) -> str:
        counts = self.counts()
        notes = {
            "held_out": "held out for the test split",
            "truncated": "truncated",
            "rejected": "rejected",
            "seen_in_training": "with an image that is also trained on",
        }
        summary = f"{self.rows:,} rows, {len(self.images):,} images, {self.tokens:,} tokens"
        return summary + "".join(f"; {counts[x]:,} {notes[x]}" for x in notes if counts[x])


def listed(remarks: Sequence[Remark], rest: str = "") -> str:
    """A line for each of the first few. `rest` says where the others are."""
    lines = [f"\n  {each}" for each in remarks[:NUM_SHOWN]]
    if len(remarks) > NUM_SHOWN:
        lines.append(f"\n  and {len(remarks) - NUM_SHOWN:,} more{rest}")
    return "".join(lines)


def check_rejections(
    rejections: Sequence[Remark], num_rows: int, source: str, max_share: float
) -> None:
    num_blank = sum(each.reason == BLANK for each in rejections)
    num_bad, num_rows = len(rejections) - num_blank, num_rows - num_blank
    tolerated = max(max_share * num_rows, ALWAYS_TOLERATED) if max_share else 0
    if not num_rows:
        raise UserError(f"{source} has no rows but blank ones.")
    if num_bad > tolerated or num_bad >= num_rows:
        advice = ", or raise data.max_rejected" if num_bad < num_rows else ""
        raise UserError(
            f"{num_bad:,} of the {num_rows:,} rows in {source} are unusable. Mend them{advice}."
        )


def _append(remarks: list[Remark], remark: Remark) -> None:
    """The captions of one row are several records, but one line of a report."""
    if remarks[-1:] != [remark]:
        remarks.append(remark)
