"""The one reader: a file, a folder, a hub id or loaded rows -> a stream of rows."""

import gzip
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.files.records import Reading, Record, Records
from keeptune.inputs.forms.cells import parse_json
from keeptune.inputs.forms.convert import ColumnRequest, Converter
from keeptune.inputs.forms.detect import check_roles
from keeptune.inputs.rows import Row, Skipped

# Data sets of the `datasets` library are iterables of mappings, and naming them would import it.
Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class ReadOptions:
    columns: Mapping[str, str] = field(default_factory=dict)
    group_by: str | None = None
    encoding: str | None = None
    strict: bool = True


class Reader:
    def __init__(self, source: Source, options: ReadOptions = ReadOptions()) -> None:  # noqa: B008
        check_roles(options.columns)
        self._source, self._options = source, options
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "rows in memory"
        if isinstance(source, str | os.PathLike) and not Path(source).is_file():
            raise InputError(f"{self.name}: no such file.")
        self.detected = ""
        self.notes: list[str] = []

    def digest(self) -> str:
        if isinstance(self._source, str | os.PathLike):
            with Path(self._source).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        return hashlib.sha256(repr(list(self._source)).encode()).hexdigest()

    def __iter__(self) -> Iterator[Row | Skipped]:
        request = ColumnRequest(self._options.columns, self._options.group_by, self._options.strict)
        reading = Reading(self.name, request.is_header)
        converter = Converter(reading, request)
        yield from converter.rows(self._records(reading))
        self.detected, self.notes = f"JSONL, {converter.form_name}", reading.notes

    def _records(self, reading: Reading) -> Records:
        if not isinstance(self._source, str | os.PathLike):
            yield from (Record(line, row) for line, row in enumerate(self._source, 1))
            return
        with (gzip.open if self.name.endswith(".gz") else open)(
            self._source, "rt", encoding="utf-8-sig"
        ) as file:
            for line, text in enumerate(file, 1):
                if text.strip():
                    try:
                        yield Record(line, parse_json(text))
                    except json.JSONDecodeError:
                        yield reading.skip(line, "not valid JSON; correct or remove the line")
