"""The one reader: a file, a folder, a hub id or loaded rows -> a stream of rows.

`files` turns each format into records of named cells, and `forms` turns those into rows.
"""

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from keeptune.errors import InputError
from keeptune.inputs.files import formats, sources
from keeptune.inputs.files.encodings import Encodings
from keeptune.inputs.files.records import Reading, Unreadable
from keeptune.inputs.forms.convert import Converter
from keeptune.inputs.forms.detect import plain_name
from keeptune.inputs.forms.request import ColumnRequest
from keeptune.inputs.rows import Row, Skipped

# The data sets of the `datasets` library are iterables of mappings, and naming them would import it.
Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_NOTES_SHOWN = 20
_KINDS_SHOWN = 4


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
        self.repeats: dict[str, float] = {}  # by file, how often an epoch holds its rows
        self.row_filter: Callable[[Row], str | None] | None = (
            None  # a row is skipped for the reason that it gives
        )

    def filtered(self, row_filter: Callable[[Row], str | None]) -> Self:
        reader = copy.copy(self)
        reader.row_filter = row_filter
        return reader

    def digest(self) -> str:
        """A hash of the content alone: not of its path, its time or the options."""
        return self._origin.digest()

    def sources(self) -> list[tuple["Reader", float]]:
        """Each with its weight."""
        return [(self, 1)]

    def files(self) -> list[str]:
        return [part.name for part in self._origin.parts()]

    def source_of(self, file: str) -> str:
        """The name under which this file, or its folder, was given."""
        return self.name

    def columns(self) -> set[str]:
        """The plain names in the first rows of its first file that can be read."""
        for part in self._origin.parts():
            with suppress(Unreadable):
                rows = sources.first_names(part.read(Reading(part.name, self._request)))
                return {plain_name(name) for names in rows for name in names}
        return set()

    def listing(self) -> list[str]:
        """What messages depend on beside the content: the files' names, and those that were passed over."""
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
                    # Also for a caller that stops early.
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
        if len(notes) > _NOTES_SHOWN:
            self.notes.append(
                f"{self.name}: {len(notes) - _NOTES_SHOWN:,} more notes on its files are not shown."
            )


def _describe_folder(kinds: Counter[str]) -> str:
    shown = [
        f"{count:,} file{'s' * (count != 1)} of {kind}" for kind, count in kinds.most_common(_KINDS_SHOWN)
    ]
    return "folder: " + "; ".join(shown) + ("; and others" if len(kinds) > _KINDS_SHOWN else "")
