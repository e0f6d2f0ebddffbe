"""CSV and TSV, with whatever separator the spreadsheet's country uses."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

from keeptune.errors import InputError
from keeptune.inputs.files import limits, streams, tables
from keeptune.inputs.files.records import ColumnJudge, Reading, Records
from keeptune.inputs.files.tables import TableRow
from keeptune.inputs.rows import Skipped

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\uffff"  # A non-character. In a one-column file, commas are part of the text.
_EXCEL_HINT = re.compile(r'"?sep=([^\w\n"])"?[,;\t]*\n', re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """`rows` are the first rows as this dialect splits them; `header` is a position among them."""

    separator: str
    rows: list[list[str]]
    header: int | None

    @property
    def width(self) -> int:
        """The number of cells that most rows have."""
        widths = Counter(len(cells) for cells in self.rows[self.header or 0 :])
        return widths.most_common(1)[0][0] if widths else 0

    @property
    def regular(self) -> bool:
        """Whether the rows, from the header down, are plainly a table of several columns."""
        rows = self.rows[self.header or 0 :]
        fitting = sum(len(cells) == self.width for cells in rows)
        return self.width > 1 and len(rows) > 1 and fitting > 0.7 * len(rows)

    @property
    def padded(self) -> bool:
        """Whether a space follows the separators, in the header too, and so is not part of the cells."""
        header, *rows = self.rows[self.header or 0 :] or [[]]
        spaced = [cell.startswith(" ") for cells in rows for cell in cells[1:] if cell]
        return all(name.startswith(" ") for name in header[1:] if name) and 2 * sum(spaced) > len(spaced)


def sniff(head: str, columns: ColumnJudge) -> Dialect:
    """The separator under which the header names the most; failing that, the one that gives a table."""

    def merit(dialect: Dialect) -> tuple[int, int, bool, int]:
        header = [] if dialect.header is None else dialect.rows[dialect.header]
        return columns.roles_filled(header), len(header), dialect.regular, dialect.width

    hint = _EXCEL_HINT.match(head)
    lines = head.split("\n", 500)[bool(hint) : 500]
    separators = hint[1] if hint else [mark for mark in _SEPARATORS if mark in head] or ","
    return max((_try(lines, separator, columns) for separator in separators), key=merit)


def _try(lines: list[str], separator: str, columns: ColumnJudge) -> Dialect:
    _allow_long_cells()
    rows = filter(tables.filled, csv.reader((line + "\n" for line in lines), delimiter=separator))
    top = [[_unquoted(cell) for cell in cells] for cells in islice(rows, tables.HEADER_SEARCH_ROWS)]
    return Dialect(separator, top, tables.find_header(top, columns))


def _unquoted(cell: str) -> str:
    """After a separator and a space, the parser takes quotes as text until it is told of the padding."""
    return cell.replace('"', "") if cell.startswith(' "') else cell


def _allow_long_cells() -> None:
    # The csv module has only this process-wide setting, so it is raised and never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.ROW_CHARACTERS))


def read(text: IO[str], dialect: Dialect, reading: Reading) -> Records:
    one_column = dialect.header is not None and len(dialect.rows[dialect.header]) == 1
    separator = _NO_SEPARATOR if one_column else dialect.separator
    reading.format = "TSV" if separator == "\t" else "CSV"
    if separator not in (",", "\t", _NO_SEPARATOR):
        reading.details.insert(0, f"separator '{separator}'")
    return tables.read(
        _rows(text, separator, dialect.padded and not one_column, reading), reading, cells_can_shift=True
    )


class _Lines:
    """Feeds the csv module, and remembers where the row being parsed began."""

    def __init__(self, text: IO[str], file: str) -> None:
        self._lines, self._file = streams.lines(text, file), file
        self.number, self.last, self.ended = 0, "", False
        self.start_row()

    def start_row(self) -> None:
        self.row_start, self._row_size = self.number + 1, 0

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.number, self.last = self.number + 1, line
            self._row_size += len(line)
            if self._row_size > limits.ROW_CHARACTERS:
                raise self.unclosed_quote(f"within the limit of {limits.ROW_CHARACTERS:,} characters a row")
            yield "\n" if self.number == 1 and _EXCEL_HINT.match(line) else line
        self.ended = True

    def unclosed_quote(self, extent: str) -> InputError:
        return InputError(
            f"{self._file}, line {self.row_start}: a quote that opens a cell is not closed {extent}. "
            'Close it, and write a quote inside a quoted cell twice ("").'
        )


def _rows(text: IO[str], separator: str, padded: bool, reading: Reading) -> Iterator[TableRow | Skipped]:
    lines = _Lines(text, reading.file)
    # Unless strict, the parser drops stray quotes and joins rows without a word.
    parser = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        lines.start_row()
        try:
            cells = next(parser, None)
        except csv.Error:
            if lines.ended:
                raise lines.unclosed_quote("by the end of the file") from None
            if lines.number > lines.row_start:
                raise lines.unclosed_quote(f"properly: it runs on to line {lines.number}") from None
            if separator not in ("\t", _NO_SEPARATOR):
                reason = (
                    'text follows a closing quote; quote the whole cell and write inner quotes twice ("")'
                )
                yield reading.skip(lines.number, reason)
                continue
            # Many programs write TSV with no quoting, so a cell may start with a quotation.
            cells = lines.last.removesuffix("\n").split(separator)
        if cells is None:
            return
        if cells:
            yield TableRow(lines.row_start, cells)
