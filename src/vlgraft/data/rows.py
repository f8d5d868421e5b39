"""A tokenized conversation or window, and the Arrow dataset that stores many."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import xxhash
from msgspec.structs import astuple

from vlgraft.data.records import Compact, ImageFile

if TYPE_CHECKING:
    from datasets import Dataset

IMAGE = -1  # Stands for a whole image among token ids. The nth is the row's nth image.
ID_BYTES = 4
TOKENS_PER_BATCH = 2**20
DATA_FILE = "data-00000-of-00001.arrow"


class Answer(Compact, frozen=True):
    """The targets of one assistant turn or window: `sequences[sequence][start:end]`."""

    sequence: int
    start: int
    end: int
    question: str = ""  # The texts are stored for test dialogues only.
    reference: str = ""
    references: Sequence[str] = ()  # Every accepted answer, if the row gave several.
    is_context: bool = False  # The text before an answer, where that is learned too.


class Row(Compact, frozen=True):
    source_row: int
    # Usually one. A template that rewrites earlier turns needs a new sequence for each rewrite.
    sequences: Sequence[Sequence[int]]
    answers: Sequence[Answer]
    images: Sequence[ImageFile]
    num_tokens: int  # Over all sequences, with each image at its full length.
    longest_sequence: int
    persona: str = ""  # Its system message.
    record: bytes = b""  # Of a test row: its `Dialogue` or, if it has none, its `Origin`.

    @property
    def num_targets(self) -> int:
        return sum([answer.end - answer.start for answer in self.answers])


ANSWER = pa.struct(
    dict.fromkeys(("sequence", "start", "end"), pa.int32())
    | {"question": pa.string(), "reference": pa.string(), "references": pa.list_(pa.string())}
    | {"is_context": pa.bool_()}
)
SCHEMA = pa.schema(
    {
        "source_row": pa.int64(),
        "sequences": pa.list_(pa.list_(pa.int32())),
        "answers": pa.list_(ANSWER),
        "images": pa.list_(pa.struct(dict.fromkeys(ImageFile._fields, pa.string()))),
        "num_tokens": pa.int32(),
        "longest_sequence": pa.int32(),
        "persona": pa.string(),
        "record": pa.binary(),
        "image_group": pa.uint64(),  # The same for rows that show the same images.
        "source": pa.int32(),  # Its place in the split's list of sources.
        "weight": pa.float32(),  # Of that source. 0 if the split has no weights.
    }
)


class RowWriter:
    def __init__(self, stream: Any) -> None:
        self._stream, self._num_rows = stream, 0

    def write(self, rows: Iterable[Row], source: int = 0, weight: float | None = None) -> None:
        batch: list[Row] = []
        num_tokens = 0
        for row in rows:
            batch.append(row)
            if (num_tokens := num_tokens + row.num_tokens) >= TOKENS_PER_BATCH:
                self._write(batch, source, weight or 0)
                batch, num_tokens = [], 0
        if batch:
            self._write(batch, source, weight or 0)

    def _write(self, rows: list[Row], source: int, weight: float) -> None:
        columns = dict(
            zip(Row.__struct_fields__, zip(*map(astuple, rows), strict=True), strict=True)
        )
        sequences = list(chain.from_iterable(columns["sequences"]))
        packed = b"".join(sequences)  # The encoder's are arrays, so no id is ever a Python object.
        ids = pa.Array.from_buffers(
            pa.int32(), len(packed) // ID_BYTES, [None, pa.py_buffer(packed)]
        )
        subjects = (
            "".join([image.digest for image in row.images]) or str(number)
            for number, row in enumerate(rows, start=self._num_rows)
        )
        more = {
            "sequences": _lists(columns["sequences"], _lists(sequences, ids)),
            "answers": [list(map(astuple, answers)) for answers in columns["answers"]],
            "image_group": [xxhash.xxh3_64_intdigest(each.encode()) for each in subjects],
            "source": [source] * len(rows),
            "weight": [weight] * len(rows),
        }
        self._stream.write_batch(pa.RecordBatch.from_pydict(columns | more, SCHEMA))
        self._num_rows += len(rows)


@contextmanager
def writing_rows(folder: Path) -> Iterator[RowWriter]:
    """Streams rows to a dataset that `datasets.load_from_disk` opens.

    `save_to_disk` would copy every row once more, and hold them all in mapped memory.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "state.json").unlink(missing_ok=True)
    with pa.ipc.new_stream(str(folder / DATA_FILE), SCHEMA) as stream:
        yield RowWriter(stream)
    # A fixed fingerprint keeps the bytes reproducible, so equal rows retrain nothing.
    state: dict[str, Any] = {"_data_files": [{"filename": DATA_FILE}], "_fingerprint": folder.name}
    state |= dict.fromkeys(("_format_columns", "_format_type", "_split"))
    state |= {"_format_kwargs": {}, "_output_all_columns": False}
    (folder / "dataset_info.json").write_text("{}")
    (folder / "state.json").write_text(json.dumps(state))


def read_rows(dataset: "Dataset", indices: Iterable[int]) -> list[Row]:
    columns = dataset[list(indices)]
    return [
        Row(
            source_row,
            sequences,
            [Answer(**answer) for answer in answers],
            [ImageFile(**image) for image in images],
            *rest,
        )
        for source_row, sequences, answers, images, *rest in zip(
            *(columns[name] for name in Row.__struct_fields__), strict=True
        )
    ]


def prompt_ids(row: Row, num_image_tokens: int) -> np.ndarray:
    """What comes before the row's first answer, with an IMAGE for each token of an image."""
    ids = np.array(row.sequences[0][: row.answers[0].start], np.int64)
    return np.repeat(ids, np.where(ids == IMAGE, num_image_tokens, 1))


def longest_input(dataset: "Dataset") -> int:
    """A sequence's last token is only ever a target."""
    return int(dataset.data["longest_sequence"].to_numpy().max()) - 1


def _lists(items: Sequence[Any], values: pa.Array) -> pa.Array:
    offsets = pa.array(accumulate(map(len, items), initial=0), pa.int32())
    return pa.ListArray.from_arrays(offsets, values)
