"""A tokenized conversation, and the Arrow dataset that stores many."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from datasets import Dataset, Features, List, Value
from datasets.arrow_writer import ArrowWriter
from datasets.table import MemoryMappedTable

from vlgraft.data.records import ImageFile

IMAGE = -1  # Stands for a whole image among token ids. The nth is the row's nth image.


class Answer(NamedTuple):
    """The targets of one assistant turn: `sequences[sequence][start:end]`."""

    sequence: int
    start: int
    end: int
    question: str = ""  # The two texts are stored for test rows only.
    reference: str = ""


class Row(NamedTuple):
    source_row: int
    # Usually one. A template that rewrites earlier turns needs a new sequence for each rewrite.
    sequences: list[list[int]]
    answers: list[Answer]
    images: Sequence[ImageFile]
    num_tokens: int  # Over all sequences, with each image at its full length.
    longest_sequence: int

    @property
    def num_targets(self) -> int:
        return sum(answer.end - answer.start for answer in self.answers)


FEATURES = Features(
    source_row=Value("int64"),
    sequences=List(List(Value("int32"))),
    answers=List(
        dict.fromkeys(("sequence", "start", "end"), Value("int32"))
        | dict.fromkeys(("question", "reference"), Value("string"))
    ),
    images=List(dict.fromkeys(ImageFile._fields, Value("string"))),
    num_tokens=Value("int32"),
    longest_sequence=Value("int32"),
    # Rows that show the same images have the same number, counted from 0.
    image_group=Value("int64"),
)


def write_rows(rows: Iterable[Row], folder: Path) -> None:
    """Streams rows to a dataset that `datasets.load_from_disk` opens."""
    groups: dict[object, int] = {}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        path = f"{scratch}/rows.arrow"
        with ArrowWriter(features=FEATURES, path=path) as writer:
            for row in rows:
                group = tuple(image.digest for image in row.images) or row.source_row
                nested = {
                    "answers": [answer._asdict() for answer in row.answers],
                    "images": [image._asdict() for image in row.images],
                    "image_group": groups.setdefault(group, len(groups)),
                }
                writer.write(row._asdict() | nested)
            writer.finalize()
        # A fixed fingerprint keeps the bytes reproducible, so equal rows retrain nothing.
        Dataset(MemoryMappedTable.from_file(path), fingerprint=folder.name).save_to_disk(folder)


def read_rows(dataset: Dataset, indices: Iterable[int]) -> list[Row]:
    columns = dataset[list(indices)]
    return [
        Row(
            source_row,
            sequences,
            [Answer(**answer) for answer in answers],
            [ImageFile(**image) for image in images],
            *lengths,
        )
        for source_row, sequences, answers, images, *lengths in zip(
            *(columns[name] for name in Row._fields), strict=True
        )
    ]


def longest_sequence(dataset: Dataset) -> int:
    return int(dataset.data["longest_sequence"].to_numpy().max())
