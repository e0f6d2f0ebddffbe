"""Several sources read as one, each with a weight."""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from keeptune.errors import InputError, listed
from keeptune.inputs.files.json_values import is_turn
from keeptune.inputs.files.loaded import is_dataset
from keeptune.inputs.forms.detect import plain_name
from keeptune.inputs.reader import Reader, ReadOptions, Source
from keeptune.inputs.rows import Row, Skipped

# One source, a list of sources and (source, weight) pairs, or a mapping from paths to weights.
Sources = Source | Sequence[Source | tuple[Source, float]] | Mapping[str, float] | Mapping[Path, float]

_MOST_REPEATS = 1_000
_LONGEST_NAME = 60
_SOURCES_DESCRIBED = 12


def weighted_entries(given: Any) -> list[tuple[Source, float]]:
    if isinstance(given, Mapping) and given and all(isinstance(one, Real) for one in given.values()):
        return list(given.items())
    if isinstance(given, list | tuple) and given and _is_entry(given[0]):
        return [entry if _is_pair(entry) else (entry, 1) for entry in given]
    return [(given, 1)]


def open_sources(given: Sources, options: ReadOptions) -> Reader:
    entries = weighted_entries(given)
    if len(entries) > 1:
        return Combined(entries, options)
    if entries[0][1] != 1:
        raise InputError(
            "A weight sets one file against others. To read a single one more often, give --epochs."
        )
    return Reader(entries[0][0], options)


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and not isinstance(entry[0], Mapping)


def _is_entry(entry: Any) -> bool:
    """Whether this item of a list is a source, and not a row. A list of turns is a row."""
    if isinstance(entry, list | tuple):
        return _is_pair(entry) or bool(entry and isinstance(entry[0], Mapping) and not is_turn(entry[0]))
    return isinstance(entry, str | os.PathLike) or is_dataset(entry) or hasattr(entry, "itertuples")


class Combined(Reader):
    """Each row comes once. `repeats` says how often training is to read it, which is at least once."""

    def __init__(self, entries: Sequence[tuple[Source, float]], options: ReadOptions) -> None:
        self.options, self.detected, self.notes, self.row_filter = options, "", [], None
        self._readers = _readers([source for source, _ in entries], options)
        self._times = _times(self._readers, [weight for _, weight in entries])
        self.repeats, self._sources, seen = {}, dict[str, str](), set[Path]()
        for reader, times in zip(self._readers, self._times, strict=True):
            for file in reader.files():
                if (place := Path(file).expanduser().resolve()) in seen:
                    raise InputError(f"{file} is given twice. To read it more often, give it a --weight.")
                seen.add(place)
                self.repeats[file], self._sources[file] = times, reader.name
        self.name = listed([Path(reader.name).name or reader.name for reader in self._readers])
        if len(self.name) > _LONGEST_NAME:
            self.name = f"{len(entries):,} data files"

    def digest(self) -> str:
        return hashlib.sha256(" ".join(reader.digest() for reader in self._readers).encode()).hexdigest()

    def source_of(self, file: str) -> str:
        return self._sources[file]

    def sources(self) -> list[tuple[Reader, float]]:
        return list(zip(self._readers, self._times, strict=True))

    def listing(self) -> list[str]:
        return [*(entry for reader in self._readers for entry in reader.listing()), str(self._times)]

    def __iter__(self) -> Iterator[Row | Skipped]:
        counts = []
        for reader in self._readers:
            reader.row_filter, count = self.row_filter, 0
            for row in reader:
                count += isinstance(row, Row)
                yield row
            counts.append(count)
        self.notes = [note for reader in self._readers for note in reader.notes]
        total = sum(count * times for count, times in zip(counts, self._times, strict=True)) or 1
        parts = [
            f"{reader.name} ({reader.detected}; {count:,} at weight {times:.3g}, "
            f"{count * times / total:.0%} of an epoch's rows)"
            for reader, count, times in zip(self._readers, counts, self._times, strict=True)
        ]
        self.detected = listed(parts, _SOURCES_DESCRIBED)


def _readers(sources: list[Source], options: ReadOptions) -> list[Reader]:
    """A flag applies to those sources that have its column, and must apply to one."""
    readers = []
    for number, source in enumerate(sources, 1):
        label, names = f"rows in memory {number}", set[str]()
        if options.columns or options.group_by:
            names = Reader(source, replace(options, strict=False), label=label).columns()
        columns = {
            role: column
            for role, column in options.columns.items()
            if plain_name(role) == "ignore" or _has(names, column)
        }
        group_by = options.group_by if options.group_by and _has(names, options.group_by) else None
        readers.append(Reader(source, replace(options, columns=columns, group_by=group_by), label=label))
    unmet = [
        f"--column {role}={column}"
        for role, column in options.columns.items()
        if not any(role in reader.options.columns for reader in readers)
    ]
    if options.group_by and not any(reader.options.group_by for reader in readers):
        unmet.append(f"--group-by {options.group_by}")
    if unmet:
        raise InputError(f"{unmet[0]} names a column that none of the data files has. Check its spelling.")
    return readers


def _has(names: set[str], column: str) -> bool:
    """Names with commas between are one column, or several."""
    return plain_name(column) in names or names.issuperset(map(plain_name, column.split(",")))


def _times(readers: list[Reader], weights: list[Any]) -> list[float]:
    for reader, weight in zip(readers, weights, strict=True):
        if not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
            raise InputError(f"The weight of {reader.name} cannot be {weight!r}. Give a number above zero.")
    if max(weights) > _MOST_REPEATS * min(weights):
        raise InputError(f"One weight is over {_MOST_REPEATS:,} times another. Bring them closer.")
    return [round(float(weight / min(weights)), 6) for weight in weights]
