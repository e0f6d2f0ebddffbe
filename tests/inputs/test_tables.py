import datetime
import gzip

import pyarrow
import pytest
from inputs.reading import as_csv, as_parquet, as_xlsx, chat, contents, described, outcomes, read

from keeptune.errors import InputError
from keeptune.inputs.rows import Labelled, Text

HEADER = ["question", "answer"]
BODY = [["Agent?", "007"], ["Sodium, in short?", "NA"], ['Say "no"; twice', "null"], ["Café?", " a\nb"]]
EXPECTED = [chat(*cells) for cells in BODY]
CLEAN = as_csv([HEADER, *BODY], lineterminator="\n")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CLEAN),
        ("a.csv", CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r")),
        ("a.csv", as_csv([HEADER, *BODY], delimiter=";")),
        ("a.csv", "sep=|\n" + as_csv([HEADER, *BODY], delimiter="|")),
        ("a.csv", as_csv([[" Question", "ANSWER\xa0"], *BODY])),
        ("a.csv", as_csv([["Text"], [], ["Exported", "today"], HEADER, ["", ""], *BODY, [" ", ""]])),
        ("a.csv", as_csv([["", *cells, ""] for cells in [HEADER, *BODY]])),
        ("a.txt", as_csv([HEADER, *BODY], delimiter="\t")),
        ("a.xlsx", CLEAN),
        ("a.json", CLEAN),
    ],
)
def test_tables_as_people_save_them(write, name, text):
    assert contents(write(name, text)) == EXPECTED


def test_what_was_detected_and_passed_over(write):
    reader = described(write("a.csv", "My questions\n" + as_csv([HEADER, *BODY], delimiter=";"), "utf-16"))
    assert reader.detected == "CSV (separator ';', utf-16), question/answer rows"
    assert "passed over line 1, above the header on line 2" in reader.notes[0]


def test_a_space_after_each_separator_is_not_text(write):
    path = write("a.csv", 'question, answer\nOne?, "Yes, one"\nTwo?, No\n')
    assert contents(path) == [chat("One?", "Yes, one"), chat("Two?", "No")]


def test_commas_are_text_in_a_single_column(write):
    assert contents(write("a.csv", 'text\nYes, well\n"a\nb"\n')) == [Text("Yes, well"), Text("a\nb")]


def test_unquoted_tsv_keeps_its_quotes(write):
    assert contents(write("a.tsv", 'text\tlabel\n"No," it said\tbad\n')) == [Labelled('"No," it said', "bad")]


def test_faulty_rows_have_their_real_lines(write):
    found = outcomes(
        write("a.csv", 'question,answer\n"a\nb",c\n\nd,e,f\ng\nh,\n"i" j,k\nquestion,answer\nl,m\n')
    )
    assert [found.pop(2), found.pop(10)] == [chat("a\nb", "c"), chat("l", "m")]
    reasons = {5: "3 cells", 6: "1 cell where", 7: "is empty", 8: "closing quote", 9: "repeats the header"}
    assert found.keys() == reasons.keys()
    assert all(reasons[line] in reason for line, reason in found.items())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('question,answer\na,b\nc,"d\ne,f\n', "line 3: a quote .* not closed by the end of the file"),
        ('question,answer\nc,"d\ne,f\ng,"h"\n', "line 2: a quote .* runs on to line 4"),
        (
            "question,answer,Answer\na,b,c\n",
            "line 1: the header has duplicate columns, 'answer' and 'Answer'",
        ),
        ("Export\nTicket;Reply\na;b\nc;d\n", "line 2: .* columns found are 'Ticket', 'Reply'"),
        ("Body,Kind\na,image\nb,text\nc,text\n", "columns found are 'Body', 'Kind'"),
        ("question,answer\n", "has no rows"),
    ],
)
def test_faulty_files(write, text, message):
    with pytest.raises(InputError, match=message):
        read(write("a.csv", text))


def test_a_mistyped_column_still_finds_the_header(write):
    with pytest.raises(InputError, match=r"answer=Repyl names a column .* are 'Ticket', 'Reply'"):
        read(write("a.csv", "Export\nTicket;Reply\na;b\n"), columns={"prompt": "Ticket", "answer": "Repyl"})


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_workbooks_and_parquet_by_content(write, pack):
    assert contents(write("a.csv", pack(as_xlsx(Data=[["Title"], [], HEADER, *BODY])))) == EXPECTED
    rows = [dict(zip(HEADER, cells, strict=True)) for cells in BODY]
    assert contents(write("b.csv", pack(as_parquet(rows)))) == EXPECTED


def test_the_sheet_with_a_known_header_is_read_and_the_others_named(write):
    path = write("a.xlsx", as_xlsx(Cover=[["About"]], Data=[HEADER, [], ["a", "#N/A"], ["b", "c"]], Empty=[]))
    found = outcomes(path)
    assert "formula error" in found[3]
    assert found[4] == chat("b", "c")
    assert "read sheet 'Data' and not 'Cover'." in described(path).notes[0]


def test_workbook_cells_read_as_displayed(write):
    moment = datetime.datetime(2024, 2, 3, 14, 5)
    shown = [
        (42, "42"),
        (0.1 + 0.2, "0.3"),
        (True, "TRUE"),
        ((7, "000"), "007"),
        ((1.5, "0.00"), "1.50"),
        ((2.5, "0"), "3"),
        ((0.255, "0.0%"), "25.5%"),
        ((-1234.5, '"$"#,##0.00_);\\("$"#,##0.00\\)'), "($1,234.50)"),
        ((3, "#,##0.00\\ [$€-407]"), "3.00 €"),
        ((moment.date(), "mm-dd-yy"), "2024-02-03"),
        ((moment, "d mmm yyyy"), "3 Feb 2024"),
        ((moment, "dd/mm/yyyy h:mm AM/PM"), "03/02/2024 2:05 PM"),
        ((moment.time(), "hh:mm"), "14:05"),
        ("a_x000D_\nb", "a\nb"),
    ]
    path = write("a.xlsx", as_xlsx(Data=[HEADER, *(["q", cell] for cell, _ in shown)]))
    assert contents(path) == [chat("q", text) for _, text in shown]


def test_parquet_numbers_and_class_names(write):
    table = pyarrow.table({"question": ["q"], "answer": pyarrow.array([0.1], pyarrow.float32())})
    assert contents(write("a.parquet", as_parquet(table))) == [chat("q", "0.1")]
    features = '{"info": {"features": {"label": {"names": ["bad", "good"]}}}}'
    table = pyarrow.table({"text": ["a", "b"], "label": [1, -1]}, metadata={"huggingface": features})
    found = outcomes(write("b.parquet", as_parquet(table)))
    assert found[1] == Labelled("a", "good")
    assert "'label' is empty" in found[2]


def test_parquet_does_not_lend_one_call_the_arguments_of_another(write):
    calls = [{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {"y": 2}}]
    rows = [{"messages": [{"role": "assistant", "tool_calls": [call]}]} for call in calls]
    found = contents(write("a.parquet", as_parquet(rows)))
    assert [row.messages[0]["tool_calls"][0]["function"] for row in found] == calls
