"""The report model: what each medium shows of a block, and that text stays text in all of them."""

import csv
import io

from reporting.reading import printed, squeezed, words

from keeptune.reporting.blocks import (
    Cell,
    Column,
    Details,
    Heading,
    HeatMap,
    Notice,
    Pairs,
    Paragraph,
    Patch,
    Quote,
    Row,
    Said,
    Section,
    Table,
    folded,
    in_terminal,
    marked,
    on_page,
)
from keeptune.reporting.report import Report, to_csv

MARKUP = '"><script>[/b]\x1b'


def test_each_medium_shows_its_own_blocks_columns_and_small_print():
    columns = ["Name", Column("Accuracy", "Acc"), Column("Time", only="page"), Column("Never", when=False)]
    table = Table(columns, [Row(["a", Cell("-1", note="[-2, 0]", dim="+/-1"), "3 s", "x"], marks=">")])
    content = [table, on_page(Paragraph("Long.")), in_terminal(Paragraph("Brief.")), Details("More", table)]
    report = Report("Verdict.", body=Section("Title", content, "Intro.", "one"), headline_last=True)
    shown = "Name Accuracy Time a −1 [−2, 0] 3 s"
    assert words(report.html(), "one") == f"Title Intro. {shown} Long. More {shown}"
    assert squeezed(printed(report)) == "Name Acc > a -1+/-1 Brief. Verdict."


def test_what_is_empty_is_left_out_and_the_terminal_builds_nothing_for_the_page():
    built = []
    empty = [
        Paragraph(""),
        Notice("But"),
        Table(["Name"], []),
        folded([], 3),
        on_page(lambda: built.append(1)),
    ]
    report = Report("Verdict.", body=Section("Title", empty))
    assert (printed(report), built) == ("Verdict.\n", [])
    assert ("Title" in report.html(), built) == (False, [1])


def test_labelled_lines_are_aligned_and_a_label_is_set_once():
    report = Report("Verdict.", [Paragraph("Because.", "Why"), Notice("Caveats", items=["One.", "Two."])])
    lines = [line.rstrip() for line in printed(report).splitlines()]
    assert lines == ["Verdict.", "", "Why      Because.", "Caveats  One.", "         Two."]


def test_text_stays_text_in_every_block():
    text = MARKUP
    cell = Cell(text, aside=text, note=text, tags=[text], link=text, dim=text)
    blocks = [
        Heading(text),
        Paragraph(text, text, figure=text),
        Notice(text, text, [text]),
        Pairs([(text, text)]),
        Table([Column(text, note=text, group=text)] * 2, [Row([cell, cell])]),
        Quote(text, text, [Said(text, text)], text),
        HeatMap(text, text, text, [1], [(1, text, [Patch(text, 0)])]),
        Details(text, Paragraph(marked("<b>{}</b>", text))),
    ]
    report = Report(text, body=Section(text, blocks, text, text), subject=[text], warnings=[text])
    page, output = report.html(), printed(report, width=300)
    assert "<script" not in page and "\x1b" not in page + output
    assert output.count('"><script>[/b]\\x1b') == 17


def test_a_spreadsheet_runs_no_cell_and_loses_no_digit():
    rows = list(csv.reader(io.StringIO(to_csv(["=a", "b"], [[" @x\x1b", -1 / 3], [["é"], None]]))))
    assert rows == [["'=a", "b"], ["' @x\\x1b", repr(-1 / 3)], ['["é"]', ""]]
