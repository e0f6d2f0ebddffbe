"""Reading files, folders, hub data sets and rows in memory as a stream of rows, singly or with weights.

`files` turns each format into records of named cells, and `forms` turns those into rows.
"""

import copy
import hashlib
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, Self

from keeptune.errors import InputError, listed
from keeptune.inputs.files import formats, sources
from keeptune.inputs.files.json_rows import is_turn
from keeptune.inputs.files.loaded import is_dataset
from keeptune.inputs.files.records import Reading, Unreadable
from keeptune.inputs.files.streams import Encodings
from keeptune.inputs.forms.convert import Converter
from keeptune.inputs.forms.detect import ColumnRequest, plain_name
from keeptune.inputs.rows import Row, Skipped

# The data sets of the `datasets` library are iterables of mappings, and naming them would import it.
Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_NOTES_SHOWN = 20
_KINDS_SHOWN = 4

# One source, a list of sources and (source, weight) pairs, or a mapping from paths to weights.
Sources = Source | Sequence[Source | tuple[Source, float]] | Mapping[str, float] | Mapping[Path, float]

_MOST_REPEATS = 1_000
_LONGEST_NAME = 60
_SOURCES_DESCRIBED = 12


@dataclass(frozen=True)
class ReadOptions:
    """`--column ROLE=NAME` as role to name, `--group-by` and `--encoding`.

    Unless `strict`, a column that the file lacks is no error: probe files share the flags of the data.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    group_by: str | None = None
    encoding: str | None = None
    strict: bool = True
    facts: bool = False  # read a question and its answer as a fact, not as a conversation


_NO_OPTIONS = ReadOptions()


class Reader:
    """Streams rows, as often as it is iterated. A faulty row is `Skipped`; a faulty file is `InputError`.

    After a whole pass, `detected` names the format and form, and `notes` holds what to tell the user.
    """

    whole = False  # every row must be trained on, so none is held out

    def __init__(
        self,
        source: Source,
        options: ReadOptions = _NO_OPTIONS,
        request: ColumnRequest | None = None,
        label: str | None = None,
    ) -> None:
        self.options = options
        self._request = request or ColumnRequest(
            options.columns, options.group_by, options.strict, options.facts
        )
        self._origin = sources.locate(source, Encodings(options.encoding), self._request, label)
        self.name = self._origin.name
        self.detected = ""
        self.notes: list[str] = []
        self.repeats: dict[str, float] = {}  # by file, how many times an epoch reads its rows
        self.row_filter: Callable[[Row], str | None] | None = None  # returns the reason to skip a row

    def filtered(self, row_filter: Callable[[Row], str | None]) -> Self:
        reader = copy.copy(self)
        reader.row_filter = row_filter
        return reader

    def digest(self) -> str:
        """A hash of the content alone: not of its path, its time or the options."""
        return self._origin.digest()

    def sources(self) -> list[tuple["Reader", float]]:
        """The reader of each source, with its weight."""
        return [(self, 1)]

    def files(self) -> list[str]:
        return [part.name for part in self._origin.parts()]

    def source_of(self, file: str) -> str:
        """The name under which this file, or its folder, was given."""
        return self.name

    def columns(self) -> set[str]:
        """The normalised column names of the first rows of the first readable file."""
        for part in self._origin.parts():
            with suppress(Unreadable):
                rows = sources.first_names(part.read(Reading(part.name, self._request)))
                return {plain_name(name) for names in rows for name in names}
        return set()

    def listing(self) -> list[str]:
        """The part of a cache key that the content does not cover: file names, notes and the filter."""
        row_filter = [self.row_filter.__qualname__] if self.row_filter else []
        return [*self.files(), *self._origin.notes, *row_filter]

    def __iter__(self) -> Iterator[Row | Skipped]:
        parts = self._origin.parts()
        notes = list(self._origin.notes)
        kinds, unreadable = Counter[str](), []
        for part in parts:
            reading = Reading(part.name, self._request)
            converter = Converter(reading, self._request)
            try:
                for row in converter.rows(part.read(reading)):
                    # Set now, in case the caller stops early.
                    self.detected = self.detected or converter.describe()
                    reason = self.row_filter(row) if self.row_filter and isinstance(row, Row) else None
                    yield Skipped(row.file, row.line, reason) if reason else row
            except Unreadable as error:
                if not self._origin.folder or formats.extension(Path(part.name)) in formats.DATA:
                    raise
                unreadable.append(str(error))
                yield Skipped(part.name, 1, error.reason)
                continue
            if converter.form_name:
                kinds[converter.describe()] += 1
            else:
                reading.note("it has no rows.")
            notes += reading.notes
        if self._origin.folder:
            self._origin.folder.require_most_read(unreadable)
        if not kinds:
            raise InputError(f"{self.name} has no rows: it is empty, or has only a header. Add some.")
        self.detected = next(iter(kinds)) if parts[0].name == self.name else _describe_folder(kinds)
        self.notes = notes[:_NOTES_SHOWN]
        if (hidden := len(notes) - _NOTES_SHOWN) > 0:
            self.notes.append(f"{self.name}: {hidden:,} more notes on its files are not shown.")


def _describe_folder(kinds: Counter[str]) -> str:
    shown = [
        f"{count:,} file{'s' * (count != 1)} of {kind}" for kind, count in kinds.most_common(_KINDS_SHOWN)
    ]
    return "folder: " + "; ".join(shown) + ("; and others" if len(kinds) > _KINDS_SHOWN else "")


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
    """Several sources as one. Each row is yielded once; `repeats` tells training how often to read it."""

    def __init__(self, entries: Sequence[tuple[Source, float]], options: ReadOptions) -> None:
        self.options, self.detected, self.notes, self.row_filter = options, "", [], None
        self._readers = _readers([source for source, _ in entries], options)
        self._weights = _repeat_counts(self._readers, [weight for _, weight in entries])
        self.repeats, self._sources, seen = {}, dict[str, str](), set[Path]()
        for reader, times in zip(self._readers, self._weights, strict=True):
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
        return list(zip(self._readers, self._weights, strict=True))

    def listing(self) -> list[str]:
        return [*(entry for reader in self._readers for entry in reader.listing()), str(self._weights)]

    def __iter__(self) -> Iterator[Row | Skipped]:
        counts = []
        for reader in self._readers:
            reader.row_filter, count = self.row_filter, 0
            for row in reader:
                count += isinstance(row, Row)
                yield row
            counts.append(count)
        self.notes = [note for reader in self._readers for note in reader.notes]
        total = sum(count * times for count, times in zip(counts, self._weights, strict=True)) or 1
        parts = [
            f"{reader.name} ({reader.detected}; {count:,} at weight {times:.3g}, "
            f"{count * times / total:.0%} of an epoch's rows)"
            for reader, count, times in zip(self._readers, counts, self._weights, strict=True)
        ]
        self.detected = listed(parts, _SOURCES_DESCRIBED)


def _readers(sources: list[Source], options: ReadOptions) -> list[Reader]:
    """A column flag applies to the sources that have the column, and at least one must have it."""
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
    """A name with commas may be one column, or a list of columns."""
    return plain_name(column) in names or names.issuperset(map(plain_name, column.split(",")))


def _repeat_counts(readers: list[Reader], weights: list[Any]) -> list[float]:
    for reader, weight in zip(readers, weights, strict=True):
        if not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
            raise InputError(f"The weight of {reader.name} cannot be {weight!r}. Give a number above zero.")
    if max(weights) > _MOST_REPEATS * min(weights):
        raise InputError(f"One weight is over {_MOST_REPEATS:,} times another. Bring them closer.")
    return [round(float(weight / min(weights)), 6) for weight in weights]
