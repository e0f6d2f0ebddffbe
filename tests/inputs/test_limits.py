import bz2
import csv
import gzip
import io
import json
import pickle
import tracemalloc
import zipfile

import pyarrow
import pytest
from inputs.reading import as_csv, as_jsonl, as_parquet, as_xlsx, contents, read

from keeptune.errors import InputError
from keeptune.inputs.files import limits
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Text

ROW = '{"text": "a"}\n'
LONG = "x" * 5_000


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps([{"text": "a"}]), "is a pickle"),
        (pickle.dumps([{"text": "a"}], protocol=0), "is a pickle"),
        (gzip.compress(pickle.dumps({"text": "a"}, protocol=2)), "is a pickle"),
        (bytes(range(256)) * 4, "binary data"),
        (bytes(1000), "binary data"),
        (b"%PDF-1.7", "is a damaged PDF"),
        (b"\xd0\xcf\x11\xe0", "Save it as .xlsx"),
        (bz2.compress(ROW.encode()), "Unpack it first"),
        (zipped("a.jsonl", ROW), "not an Excel workbook"),
        (gzip.compress(ROW.encode() * 99)[:-10], "cut short"),
        (gzip.compress(ROW.encode())[:-8] + bytes(8), "damaged gzip"),
        (as_xlsx(Data=[["text"], ["a"]])[:-50], "not a readable workbook"),
        (as_parquet([{"text": "a"}])[:-50], "not a readable Parquet"),
        (ROW.encode("utf-32"), "UTF-32. Save it as UTF-8"),
        (ROW.encode("utf-16")[:-1], "not valid utf-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_not_data(write, content, message):
    with pytest.raises(InputError, match=f"a.jsonl.*{message}"):
        read(write("a.jsonl", content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", ROW + as_jsonl([{"text": LONG}])),
        ("a.json", f'[{{"text": "a"}},\n{{"text": "{LONG}"}}]'),
        ("a.json", "\n" + json.dumps({"text": "a", "more": [1] * 2_000})),
        ("a.csv", f"text\n{LONG}\n"),
        ("a.csv", 'text\n"' + "x\n" * 2_000),
        ("a.xlsx", as_xlsx(Data=[["text"], [LONG]])),
        ("a.parquet", as_parquet([{"text": "a"}, {"text": LONG}])),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_a_row_over_the_limit(write, monkeypatch, name, content):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1_000)
    with pytest.raises(InputError, match=r"line 2: .* limit of 1,000 characters"):
        read(write(name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_book_in_one_cell_is_within_the_limit(write, name):
    book = "word, " * 500_000
    text = as_csv([["text"], [book]]) if name == "a.csv" else as_jsonl([{"text": book}])
    limit = csv.field_size_limit(1_000)  # the process-wide one is neither used nor changed
    try:
        assert contents(write(name, text)) == [Text(book)]
    finally:
        assert csv.field_size_limit(limit) == 1_000


@pytest.mark.parametrize("depth", [64, 100_000])
@pytest.mark.parametrize("layout", [ROW + "{}", '[{{"text": "a"}},\n{}]', '{{"data":\n[{}]}}'])
def test_nesting(write, layout, depth):
    def nested(levels):
        row = '{"text": "a", "more": ' + "[" * levels + "]" * levels + "}"
        return write("a.jsonl", ROW + row if layout.startswith(ROW) else layout.format(row))

    assert contents(nested(63))[-1] == Text("a")
    with pytest.raises(InputError, match=r"line 2: .* limit of 64 levels"):
        read(nested(depth))


@pytest.mark.parametrize(("column", "message"), [("contents", "limit of 64"), ("Ticket", "cannot tell")])
def test_nesting_in_a_cell_that_decides_the_form(column, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read([{column: '{"role": ' + "[" * 100 + "]" * 100 + "}"}])


def test_a_row_that_holds_itself():
    row = {"text": "a"}
    row["self"] = row
    with pytest.raises(InputError, match="limit of 64 levels"):
        read([row])
    with pytest.raises(InputError):
        Reader([row]).digest()


@pytest.mark.parametrize(
    ("name", "start", "blank"),
    [("a.jsonl", ROW * 2, "\n"), ("a.json", "[", "\n"), ("a.csv", "text,id\n", ",\n"), ("a.txt", "a", " \n")],
)
def test_endless_blank_lines(write, monkeypatch, name, start, blank):
    monkeypatch.setattr(limits, "BLANK_LINES", 1_000)
    with pytest.raises(InputError, match="blank lines in a row"):
        read(write(name, start + blank * 5_000))


def test_a_gzip_bomb_is_refused_before_its_first_row(write):
    reader = Reader(write("a.jsonl.gz", gzip.compress(ROW.encode() * 500_000) * 150))
    with pytest.raises(InputError, match="unpacks to over 250 times"):
        next(iter(reader))


def test_workbook_and_parquet_bombs(write, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_FLOOR", 1_000_000)
    repeated = pyarrow.table({"text": [LONG] * 1_000})
    for bomb in (zipped("xl/sharedStrings.xml", bytes(2_000_000)), as_parquet(repeated)):
        with pytest.raises(InputError, match="unpacks to over"):
            read(write("bomb", bomb))


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.jsonl", "", '{"text": "%s"}\n', ""),
        ("a.json", '{"data": [', '{"text": "%s"},', "]}"),
        ("a.json", "[", '{"text": "\\":%s", "id": 1}, ', "]"),
        ("a.csv", "text,id\n", "%s,1\n", ""),
        ("a.txt", "", "%s ", ""),
    ],
)
def test_memory_does_not_grow_with_the_file(write, name, start, row, end):
    reader = Reader(write(name, start + (row % ("word " * 700)) * 1_500 + end))
    tracemalloc.start()
    try:
        count = sum(1 for _ in reader)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count > 1_250
    assert peak < 3_000_000
