"""Parquet and Arrow files, with or without embedded images."""

import json
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vlgraft.data.limits import MAX_ROW_BYTES
from vlgraft.data.readers.raw import RawRow, too_large
from vlgraft.errors import UserError, first_line

ROWS_PER_BATCH = 128  # Few, as each may hold images.


def read_columnar(stream: BinaryIO, name: str, container: str) -> Iterator[RawRow]:
    try:
        for batch in _batches(stream, container):
            labels = _class_labels(batch.schema)
            size = batch.nbytes // max(1, len(batch))
            if batch.nbytes > MAX_ROW_BYTES and any(
                batch.slice(index, 1).nbytes > MAX_ROW_BYTES for index in range(len(batch))
            ):
                raise too_large(name)
            for index, kind in enumerate(batch.schema.types):
                # Python would print 0.1 as 0.10000000149, and cannot hold every date.
                if pa.types.is_float32(kind) or pa.types.is_temporal(kind):
                    text = pc.cast(batch[index], pa.string())
                    text = pc.if_else(pc.equal(text, "nan"), None, text)
                    batch = batch.set_column(index, batch.schema.names[index], text)
            for row in batch.to_pylist(maps_as_pydicts="lossy"):
                for column, names in labels.items():
                    row[column] = names.get(row[column])
                yield RawRow(row, size, container)
    except (pa.ArrowException, OverflowError, ValueError) as error:
        raise UserError(f"{name} is not valid {container}: {first_line(error)}") from None


def _batches(stream: BinaryIO, container: str) -> Iterable[pa.RecordBatch]:
    if container == "Arrow":
        is_feather = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if not is_feather:
            return pa.ipc.open_stream(stream)
        feather = pa.ipc.open_file(stream)
        return map(feather.get_batch, range(feather.num_record_batches))
    # With a buffer, a row group of gigabytes is read a page at a time.
    file = pq.ParquetFile(stream, buffer_size=2**22, pre_buffer=False)
    return file.iter_batches(ROWS_PER_BATCH, use_threads=False)


def _class_labels(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """`datasets` stores a label as its number, and the names beside the table."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in info.get("features", {}).items()
        if column in schema.names and isinstance(feature, dict) and "names" in feature
    }
