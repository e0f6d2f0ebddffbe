"""Rows of cells -> records: finding the header, and what lies above and beside it. For CSV and xlsx."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from keeptune.errors import InputError
from keeptune.inputs.files import limits
from keeptune.inputs.files.records import ColumnJudge, Reading, Record, Records
from keeptune.inputs.rows import Skipped

HEADER_SEARCH_ROWS = 30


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
    """`cells_can_shift`: a stray separator or line end moves cells, so their count is checked."""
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
        # Shows the columns to whoever reports that they are no form.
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
    """With no known names to go by: the first row at least as wide as most."""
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
