"""Short ways to write and read rows in tests."""

import csv
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet

from keeptune.inputs.reader import Reader, ReadOptions
from keeptune.inputs.rows import Conversation, Row, Skipped

chat = Conversation.of


def read(source, **options):
    return list(Reader(source, ReadOptions(**options)))


def contents(source, **options):
    """The rows' content, where no row may be skipped."""
    rows = read(source, **options)
    assert [row for row in rows if isinstance(row, Skipped)] == []
    return [row.content for row in rows]


def outcomes(source, **options):
    """Each line's content, or its reason for being skipped."""
    return {row.line: row.content if isinstance(row, Row) else row.reason for row in read(source, **options)}


def described(source, **options):
    reader = Reader(source, ReadOptions(**options))
    list(reader)
    return reader


def as_jsonl(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def as_csv(table, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(table)
    return text.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows) if isinstance(rows, list) else rows, file)
    return file.getvalue()


def as_xlsx(**sheets):
    """A cell may be a pair of value and number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, table in sheets.items():
        sheet = book.create_sheet(title)
        for line, cells in enumerate(table, 1):
            for column, cell in enumerate(cells, 1):
                value, code = cell if isinstance(cell, tuple) else (cell, None)
                written = sheet.cell(line, column, value)
                written.number_format = code or written.number_format
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()
