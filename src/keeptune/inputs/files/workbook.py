"""Excel workbooks: the first visible sheet that has a known header."""

import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from keeptune.errors import InputError, first_line
from keeptune.inputs.files import displayed, limits, tables
from keeptune.inputs.files.records import Reading, Records, Unusable
from keeptune.inputs.files.tables import TableRow

_ROWS_AT_ONCE = 200
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")


def read(file: IO[bytes], reading: Reading) -> Records:
    import openpyxl

    reading.format = "xlsx"
    try:
        # openpyxl warns of styles and extensions that it would lose on saving, which we never do.
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        try:
            sheet = _choose_sheet(book.worksheets, reading)
            yield from tables.read(_rows(sheet, reading.file), reading, cells_can_shift=False)
        finally:
            book.close()
    except InputError:
        raise
    except Exception as error:  # Damage surfaces as whatever the zip, XML or style code happens to raise.
        raise InputError(
            f"{reading.file} is not a readable workbook ({first_line(error)}). Save it again as .xlsx or CSV."
        ) from None


def _choose_sheet(sheets: list[Any], reading: Reading) -> Any:
    tops = {}
    for sheet in sorted(sheets, key=lambda sheet: sheet.sheet_state != "visible"):
        rows = tables.without_blanks(_rows(sheet, reading.file), reading.file)
        if top := [row.cells for row in islice(rows, tables.HEADER_SEARCH_ROWS) if isinstance(row, TableRow)]:
            tops[sheet] = top
    visible = [sheet for sheet in tops if sheet.sheet_state == "visible"] or list(tops) or sheets
    known = (s for s in visible if tables.find_header(tops.get(s, []), reading.columns) is not None)
    chosen = next(known, None) or max(visible, key=lambda sheet: len(tops.get(sheet, [])))
    reading.details.append(f"sheet {chosen.title!r}")
    if others := [repr(sheet.title) for sheet in tops if sheet is not chosen]:
        reading.note(
            f"read sheet {chosen.title!r} and not {', '.join(others)}. "
            "To use another sheet, move it to the front or save it as a file of its own."
        )
    return chosen


def _rows(sheet: Any, file: str) -> Iterator[TableRow]:
    # Some writers state a wrong size for the sheet, which would hide rows.
    sheet.reset_dimensions()
    rows = enumerate(sheet.iter_rows(), 1)
    while True:
        with warnings.catch_warnings(action="ignore"):
            batch = list(islice(rows, _ROWS_AT_ONCE))
        if not batch:
            return
        for line, row in batch:
            cells = [_cell(cell) for cell in row]
            if sum(len(cell) for cell in cells if isinstance(cell, str)) > limits.ROW_CHARACTERS:
                raise limits.row_too_long(file, line)
            yield TableRow(line, cells)


def _cell(cell: Any) -> str | Unusable:
    if cell.value is None:
        return ""
    if cell.data_type == "e":
        return Unusable("holds a formula error such as #N/A or #NAME?; correct it, or store it as text")
    if isinstance(cell.value, str):
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), cell.value)
    return displayed.text(cell.value, cell.number_format or "General")
