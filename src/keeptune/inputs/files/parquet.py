"""Parquet, a few rows at a time."""

import json
from collections.abc import Iterator
from typing import IO, Any

from keeptune.errors import InputError, first_line
from keeptune.inputs.files import limits, loaded
from keeptune.inputs.files.records import Reading, Records

_ROWS_AT_ONCE = 64
_ORDINARY_EXPANSION = 20


def read(file: IO[bytes], packed_size: int, reading: Reading) -> Records:
    import pyarrow.parquet

    reading.format = "Parquet"
    try:
        # With a buffer, pages are read as needed; otherwise a whole row group is.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if clash := reading.columns.clash(table.schema_arrow.names):
            raise InputError(
                f"{reading.file} has duplicate columns, {' and '.join(map(repr, clash))}. Rename one."
            )
        rows = _rows(table, packed_size, reading.file)
        yield from loaded.records(rows, reading, _class_names(table.schema_arrow), from_arrow=True)
    except InputError:
        raise
    except Exception as error:  # Damage surfaces as Arrow, OS, Unicode and overflow errors.
        raise InputError(
            f"{reading.file} is not a readable Parquet file ({first_line(error)}). Copy or export it again."
        ) from None


def _rows(table: Any, packed_size: int, name: str) -> Iterator[dict[str, Any]]:
    import pyarrow

    stated = sum(table.metadata.row_group(index).total_byte_size for index in range(table.num_row_groups))
    limits.check_expansion(name, packed_size, stated)
    # A huge value stored once may fill every row, which only unpacking shows.
    batch_size = 1 if stated > max(_ORDINARY_EXPANSION * packed_size, 1 << 20) else _ROWS_AT_ONCE
    unpacked = 0
    for batch in table.iter_batches(batch_size, use_threads=False):
        unpacked += batch.nbytes
        limits.check_expansion(name, packed_size, unpacked)
        for index, column in enumerate(batch.schema):
            # As a Python float, a 32-bit 0.1 would read 0.10000000149.
            if pyarrow.types.is_float32(column.type):
                widened = batch.column(index).cast(pyarrow.string()).cast(pyarrow.float64())
                batch = batch.set_column(index, column.name, widened)
        yield from batch.to_pylist()


def _class_names(schema: Any) -> dict[str, list[str]]:
    """`datasets` stores class labels as numbers, and their names in the file's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: kind["names"] for name, kind in features.items() if "names" in kind}
    except (TypeError, KeyError, ValueError):
        return {}
