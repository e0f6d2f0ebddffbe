"""Excel workbooks: the first visible sheet that has a known header, with its cells as they are displayed."""

import datetime
import re
import warnings
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice
from typing import IO, Any

from keeptune.errors import InputError, first_line
from keeptune.inputs.files import limits, tables
from keeptune.inputs.files.records import Reading, Records, Unusable
from keeptune.inputs.files.tables import TableRow

_ROWS_AT_ONCE = 200
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")

_LITERAL = r'"[^"]*"|\\.|\[[^\]]*\]|[_*].'
_AFFIX = rf"(?:{_LITERAL}|[-+$€£¥%() ])*"
_NUMBER_FORMAT = re.compile(rf"({_AFFIX})([#0,]*[#0])(?:\.(0*)(#*))?({_AFFIX})")
_DATE_TOKEN = re.compile(rf"{_LITERAL}|am/pm|y+|m+|d+|h+|s+|.", re.IGNORECASE)
_SYSTEM_DATES = ("mm-dd-yy", "m/d/yy h:mm")  # Stand for "as this computer shows dates".
_EXCEL_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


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
    return _displayed(cell.value, cell.number_format or "General")


def _displayed(value: Any, code: str) -> str:
    """A number or date as the sheet shows it: 007, 1.50, 25%, 3 Feb 2024.

    openpyxl gives the value and its format code but does not apply one to the other. An uncommon code gives
    the plain number or an ISO date.
    """
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        return _number(value, code)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if "s" in code else "")
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1900, 1, 1), value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    if code in _SYSTEM_DATES or code == "General" or code.startswith("[$-F"):
        return value.isoformat(" ", "seconds").removesuffix(" 00:00:00").removeprefix("1900-01-01 ")
    return _date(value, code.split(";")[0])


def _number(value: float, code: str) -> str:
    # A spreadsheet shows 15 digits, which hides the binary noise in 0.1 + 0.2.
    plain = str(value) if isinstance(value, int) else f"{value:.15g}"
    sections = code.split(";")
    own_sign = value < 0 and len(sections) > 1
    match = _NUMBER_FORMAT.fullmatch(sections[own_sign])
    if not match:
        return plain
    before, whole, decimals, optional, after = match.groups("")
    number = abs(Decimal(plain)) * (100 if "%" in re.sub(_LITERAL, "", before + after) else 1)
    rounded = number.quantize(Decimal(10) ** -len(decimals + optional), context=_EXCEL_ROUNDING)
    integer, _, fraction = format(rounded, ",f" if "," in whole else "f").partition(".")
    fraction = fraction.rstrip("0").ljust(len(decimals), "0")
    digits = integer.zfill(whole.count("0")) + (f".{fraction}" if fraction else "")
    sign = "-" if value < 0 and not own_sign else ""
    return f"{sign}{_literals(before)}{digits}{_literals(after)}".strip()


def _literals(code: str) -> str:
    def shown(match: re.Match[str]) -> str:
        token = match[0]
        if token.startswith("[$"):
            return token[2:-1].partition("-")[0]
        return {'"': token[1:-1], "\\": token[1:]}.get(token[0], "")

    return re.sub(_LITERAL, shown, code)


def _date(value: datetime.datetime, code: str) -> str:
    tokens = _DATE_TOKEN.findall(code)
    fields = [token.lower() for token in tokens if token[0].isalpha()]
    hour = (value.hour % 12 or 12) if "am/pm" in fields else value.hour
    numbers = {"d": value.day, "m": value.month, "h": hour, "s": value.second}
    names = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    parts, seen = [], 0
    for token in tokens:
        if not token[0].isalpha():
            parts.append(_literals(token))
            continue
        field, seen = token.lower(), seen + 1
        # "m" is minutes next to hours or seconds, and the month elsewhere.
        after_hours = seen > 1 and fields[seen - 2][0] == "h"
        before_seconds = seen < len(fields) and fields[seen][0] == "s"
        if field in names:
            parts.append(value.strftime(names[field]))
        elif field[0] == "m" and (after_hours or before_seconds):
            parts.append(str(value.minute).zfill(len(field)))
        else:
            parts.append(str(numbers[field[0]]).zfill(len(field)) if field[0] in numbers else token)
    return "".join(parts)
