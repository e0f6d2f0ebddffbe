"""Rows that are Python values already: lists of dicts, data frames, and `datasets` objects."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from keeptune.errors import InputError, first_line
from keeptune.inputs.files import json_lines, limits
from keeptune.inputs.files.records import Reading, Record, Records


def is_dataset(rows: Any) -> bool:
    # Whoever has such an object has imported the library; nobody else should wait for it.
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
            yield json_lines.record(row, position, reading)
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
    """Copies one row's values as dicts and lists, holding them to the limits."""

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
        # Arrow gives each object the keys of all the others, as nulls: one tool's arguments to every call.
        kept = ((key, item) for key, item in value.items() if item is not None or not self._from_arrow)
        return {key: self.copy(item, depth + 1) for key, item in kept}
