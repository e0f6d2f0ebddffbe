"""Rows that are Python values: lists of dicts, data frames, `datasets` objects, and Parquet batches."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from keeptune.errors import InputError, first_line
from keeptune.inputs.files import json_rows, limits
from keeptune.inputs.files.records import Reading, Record, Records

_ROWS_AT_ONCE = 64
_ORDINARY_EXPANSION = 20


def is_dataset(rows: Any) -> bool:
    # Such an object implies that the library is imported, and importing it here would be slow.
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(rows, datasets.Dataset | datasets.IterableDataset)


def plain_rows(rows: Any) -> Iterable[Any]:
    if is_dataset(rows):
        return rows.with_format(None)
    if hasattr(rows, "itertuples"):
        table = rows.astype(object).where(rows.notna(), None)
        return (dict(zip(table.columns, row, strict=True)) for row in table.itertuples(index=False))
    return rows


def class_names(rows: Any) -> dict[str, list[str]]:
    features = (rows.features or {}) if is_dataset(rows) else {}
    return {name: kind.names for name, kind in features.items() if hasattr(kind, "names")}


def read(rows: Any, reading: Reading) -> Records:
    try:
        yield from records(plain_rows(rows), reading, class_names(rows), from_arrow=is_dataset(rows))
    except InputError:
        raise
    except Exception as error:  # A lazy data set runs downloads and the user's own functions.
        raise failed(reading.file, error) from error


def failed(name: str, error: Exception) -> InputError:
    return InputError(
        f"{name}: reading the rows failed ({first_line(error)}). Check that they can be iterated."
    )


def records(
    rows: Iterable[Any], reading: Reading, classes: Mapping[str, list[str]], *, from_arrow: bool
) -> Records:
    """`classes` gives the class names of columns that store them as numbers."""
    for position, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            yield json_rows.as_record(row, position, reading)
            continue
        copier = _Copier(reading.file, position, from_arrow)
        values = {name: copier.copy(value, 2) for name, value in row.items()}
        # Beside choices, the number is a position, and its name may be another number.
        if classes and not {"choices", "options"} & values.keys():
            for name, names in classes.items():
                if isinstance(number := values.get(name), int):
                    values[name] = names[number] if 0 <= number < len(names) else None
        yield Record(position, values)


class _Copier:
    """Copies one row's values as dicts and lists, and checks them against the limits."""

    def __init__(self, file: str, position: int, from_arrow: bool) -> None:
        self._file, self._position, self._from_arrow = file, position, from_arrow
        self._size = 0

    def copy(self, value: Any, depth: int) -> Any:
        self._size += len(value) if isinstance(value, str) else 1
        if self._size > limits.ROW_CHARACTERS:
            raise limits.row_too_long(self._file, self._position)
        if isinstance(value, str):
            return value
        if hasattr(value, "tolist"):
            value = value.tolist()
        if not isinstance(value, Mapping | list | tuple):
            return value
        if depth > limits.NESTING:
            raise limits.too_deep(self._file, self._position)
        if not isinstance(value, Mapping):
            return [self.copy(item, depth + 1) for item in value]
        # Arrow gives each object the keys of all the others as nulls, such as another tool's arguments.
        kept = ((key, item) for key, item in value.items() if item is not None or not self._from_arrow)
        return {key: self.copy(item, depth + 1) for key, item in kept}


def read_parquet(file: IO[bytes], packed_size: int, reading: Reading) -> Records:
    import pyarrow.parquet

    reading.format = "Parquet"
    try:
        # With a buffer, pages are read as needed; otherwise a whole row group is.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if clash := reading.columns.clash(table.schema_arrow.names):
            raise InputError(
                f"{reading.file} has duplicate columns, {' and '.join(map(repr, clash))}. Rename one."
            )
        rows = _parquet_rows(table, packed_size, reading.file)
        yield from records(rows, reading, _parquet_class_names(table.schema_arrow), from_arrow=True)
    except InputError:
        raise
    except Exception as error:  # Damage surfaces as Arrow, OS, Unicode and overflow errors.
        raise InputError(
            f"{reading.file} is not a readable Parquet file ({first_line(error)}). Copy or export it again."
        ) from None


def _parquet_rows(table: Any, packed_size: int, name: str) -> Iterator[dict[str, Any]]:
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


def _parquet_class_names(schema: Any) -> dict[str, list[str]]:
    """`datasets` stores class labels as numbers, and their names in the file's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: kind["names"] for name, kind in features.items() if "names" in kind}
    except (TypeError, KeyError, ValueError):
        return {}
