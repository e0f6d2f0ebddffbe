"""Tables as records: finding the header among the first rows, and parsing CSV and TSV in any dialect."""

import importlib.util
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from keeptune.errors import InputError
from keeptune.inputs.files import limits, streams
from keeptune.inputs.files.records import ColumnJudge, Reading, Record, Records
from keeptune.inputs.rows import Skipped

HEADER_SEARCH_ROWS = 30

_STRAY_QUOTE = 'text follows a closing quote; quote the whole cell and write inner quotes twice ("")'
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\uffff"  # A non-character. In a one-column file, commas are part of the text.
_EXCEL_HINT = re.compile(r'"?sep=([^\w\n"])"?[,;\t]*\n', re.IGNORECASE)


class TableRow(NamedTuple):
    line: int
    cells: list[Any]


def filled(cells: Sequence[Any]) -> int:
    return sum(1 for cell in cells if not isinstance(cell, str) or cell.strip())


def find_header(rows: Sequence[Sequence[Any]], columns: ColumnJudge) -> int | None:
    """The position of the first row whose cells name a known form."""
    title_like = None
    widest_above = 0
    for position, cells in enumerate(rows):
        width = filled(cells)
        roles = columns.roles_filled(cells) if 0 < width <= limits.COLUMNS else 0
        # One known word in a row no wider than those above is a value, such as the type "text".
        if roles > 1 or (roles and width > max(widest_above, 1)):
            return position
        # A lone "Text" is a title if a wider header follows.
        if roles and width == 1 and title_like is None and position < 5:
            title_like = position
        widest_above = max(widest_above, width)
    return title_like


def without_blanks(rows: Iterator[TableRow | Skipped], file: str) -> Iterator[TableRow | Skipped]:
    blanks = 0
    for row in rows:
        if isinstance(row, Skipped) or filled(row.cells):
            blanks = 0
            yield row
        elif (blanks := blanks + 1) > limits.BLANK_LINES:
            raise limits.too_many_blanks(file, row.line)


def read(rows: Iterator[TableRow | Skipped], reading: Reading, *, cells_can_shift: bool) -> Records:
    """`cells_can_shift` says that a stray separator or line end moves cells, so their count is checked."""
    rows = without_blanks(rows, reading.file)
    top = list(islice(rows, HEADER_SEARCH_ROWS))
    cells = [row.cells if isinstance(row, TableRow) else [] for row in top]
    position = find_header(cells, reading.columns)
    if position is None:
        position = _likeliest_header(cells)
    if position is None:
        yield from (row for row in top if isinstance(row, Skipped))
        return
    header = top[position]
    assert isinstance(header, TableRow)
    names = _names(header, reading)
    if not reading.columns.roles_filled(header.cells):
        # One record is enough for the error that lists the unknown columns.
        below = cells[position + 1] if position + 1 < len(cells) else []
        yield Record(header.line, {name: below[i] if i < len(below) else "" for i, name in names.items()})
        return
    if position:
        lines = f"line {top[0].line}" if position == 1 else f"lines {top[0].line} to {top[position - 1].line}"
        reading.note(f"passed over {lines}, above the header on line {header.line}.")

    width, unnamed_noted = max(names) + 1, False
    for row in chain(top[position + 1 :], rows):
        if isinstance(row, Skipped):
            yield row
            continue
        count, beyond = len(row.cells), filled(row.cells[width:])
        if cells_can_shift and (count < width or (beyond and count > len(header.cells))):
            yield reading.skip(row.line, _ragged(count, width))
            continue
        values = {name: row.cells[index] if index < count else "" for index, name in names.items()}
        if all(str(cell).strip() == name for name, cell in values.items()):
            yield reading.skip(row.line, "the row repeats the header; remove it")
            continue
        if beyond and not unnamed_noted:
            unnamed_noted = True
            reading.note(f"cells in a column with no header are not used (the first is on line {row.line}).")
        yield Record(row.line, values)


def _likeliest_header(rows: Sequence[Sequence[Any]]) -> int | None:
    """For a table with no known column names: the first row at least as wide as most."""
    widths = [filled(cells) for cells in rows]
    common = Counter(width for width in widths if width).most_common()
    if not common:
        return None
    usual = max(width for width, count in common if count == common[0][1])
    return next(position for position, width in enumerate(widths) if width >= usual)


def _names(header: TableRow, reading: Reading) -> dict[int, str]:
    names = {index: str(cell).strip() for index, cell in enumerate(header.cells) if str(cell).strip()}
    where = f"{reading.file}, line {header.line}"
    if len(names) > limits.COLUMNS:
        raise InputError(f"{where}: over the limit of {limits.COLUMNS:,} columns. Keep those you need.")
    if clash := reading.columns.clash(names.values()):
        raise InputError(
            f"{where}: the header has duplicate columns, {' and '.join(map(repr, clash))}. "
            "Rename or remove one."
        )
    return names


def _ragged(count: int, width: int) -> str:
    cure = "put double quotes around a cell that holds the separator"
    if count < width:
        cure = "add the missing cells, or put double quotes around a cell that spans lines"
    return f"the row has {count} cell{'s' * (count != 1)} where the header has {width}; {cure}"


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
    """Choose the separator under which the header has the most known names, or else gives a table."""

    def merit(dialect: Dialect) -> tuple[int, int, bool, int]:
        header = [] if dialect.header is None else dialect.rows[dialect.header]
        return columns.roles_filled(header), len(header), dialect.regular, dialect.width

    hint = _EXCEL_HINT.match(head)
    lines = head.split("\n", 500)[bool(hint) : 500]
    separators = hint[1] if hint else [mark for mark in _SEPARATORS if mark in head] or ","
    return max((_try_separator(lines, separator, columns) for separator in separators), key=merit)


def _try_separator(lines: list[str], separator: str, columns: ColumnJudge) -> Dialect:
    rows = filter(filled, _parser().reader((line + "\n" for line in lines), delimiter=separator))
    top = [[_unquoted(cell) for cell in cells] for cells in islice(rows, HEADER_SEARCH_ROWS)]
    return Dialect(separator, top, find_header(top, columns))


def _unquoted(cell: str) -> str:
    """After a separator and a space, the parser takes quotes as text until it is told of the padding."""
    return cell.replace('"', "") if cell.startswith(' "') else cell


@cache
def _parser() -> Any:
    """A private copy of the csv parser's module, so that raising its cell limit affects no other code."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)  # `_Lines` enforces the limit on a row
    return module


def read_delimited(text: IO[str], dialect: Dialect, reading: Reading) -> Records:
    one_column = dialect.header is not None and len(dialect.rows[dialect.header]) == 1
    separator = _NO_SEPARATOR if one_column else dialect.separator
    reading.format = "TSV" if separator == "\t" else "CSV"
    if separator not in (",", "\t", _NO_SEPARATOR):
        reading.details.insert(0, f"separator '{separator}'")
    rows = _csv_rows(text, separator, dialect.padded and not one_column, reading)
    return read(rows, reading, cells_can_shift=True)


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


def _csv_rows(text: IO[str], separator: str, padded: bool, reading: Reading) -> Iterator[TableRow | Skipped]:
    lines = _Lines(text, reading.file)
    # Unless strict, the parser silently drops stray quotes and joins rows.
    parser = _parser().reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        lines.start_row()
        try:
            cells = next(parser, None)
        except _parser().Error:
            if lines.ended:
                raise lines.unclosed_quote("by the end of the file") from None
            if lines.number > lines.row_start:
                raise lines.unclosed_quote(f"properly: it runs on to line {lines.number}") from None
            if separator not in ("\t", _NO_SEPARATOR):
                yield reading.skip(lines.number, _STRAY_QUOTE)
                continue
            # Many programs write TSV with no quoting, so a cell may start with a quotation.
            cells = lines.last.removesuffix("\n").split(separator)
        if cells is None:
            return
        if cells:
            yield TableRow(lines.row_start, cells)
