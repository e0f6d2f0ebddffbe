"""PDF, Word, HTML and source files, alone and in folders."""

import gzip
import json

import pytest
from inputs.documents import PICTURE, as_docx, as_pdf, locked, paragraph
from inputs.reading import as_jsonl, chat, contents, described, read

from keeptune.errors import InputError
from keeptune.inputs.rows import Skipped, Text

PAGE = """<!-- saved from a browser --><!DOCTYPE html>
<html><head><title>Tab</title><style>p {color: red}</style><script>track()</script></head>
<body><nav><a href="/">Home</a></nav><h1>Leave</h1>
<p>You get <b>28</b> days
   a year &amp; <a href="/form">a_form</a>.<p hidden>Draft<p style="display: none">Old
<ol><li>Ask<li>Wait</ol><table><tr><td>Site<td>Area<tr><td>Rijeka<td>10<sup>2</sup></table>
<pre>if x:
    y()</pre><details><summary>Who?</summary>All</details><script>more()</script></body></html>"""
PAGE_TEXT = (
    "# Leave\n\nYou get 28 days a year & a_form.\n\n1. Ask\n2. Wait\n\n"
    "|  |  |\n| --- | --- |\n| Site | Area |\n| Rijeka | 10<sup>2</sup> |\n\n"
    "```\nif x:\n    y()\n```\n\nWho?\n\nAll"
)
CODE = "question, answer\n\ndef f(a, b):\n    return a, b"
PACKAGE = json.dumps({"name": "site", "description": "Our site", "scripts": {"test": "jest"}}, indent=2)
OLD_OFFICE = b"\xd0\xcf\x11\xe0" + bytes(100)


@pytest.fixture(scope="module")
def scan():
    return as_pdf([PICTURE], [PICTURE, "Scanned with an app"])


@pytest.mark.parametrize(("name", "pack"), [("a.pdf", bytes), ("a", gzip.compress)])
def test_a_pdf_gives_its_pages_in_order(write, name, pack):
    pdf = as_pdf(["Dışarıda, kuća.", "Claims need appro-", "val by Friday."], [], ["The end."])
    path = write(name, pack(pdf))
    assert contents(path) == [Text("Dışarıda, kuća.\nClaims need approval by Friday.\n\nThe end.")]
    assert (described(path).detected, described(path).notes) == ("PDF, text rows", [])


def test_scanned_pages_among_others_are_named(write):
    path = write("a.pdf", as_pdf(["One."], [PICTURE], ["Three."]))
    assert contents(path) == [Text("One.\n\nThree.")]
    assert "fill page 2 are not read" in described(path).notes[0]


def test_a_word_document_gives_its_tables_and_its_changes_as_accepted(write):
    cells = [["Grade", "Days"], ["A", "28"]]
    rows = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in cells)
    table = "<w:tbl>" + "".join(f"<w:tr>{row}</w:tr>" for row in rows) + "</w:tbl>"
    changed = (
        "<w:del><w:r><w:delText>Monday</w:delText></w:r></w:del><w:ins><w:r><w:t>Friday</w:t></w:r></w:ins>"
    )
    path = write("a.docx", as_docx(paragraph("R&amp;D &lt;b&gt; leave") + table + f"<w:p>{changed}</w:p>"))
    assert contents(path) == [
        Text("R&D <b> leave\n\n|  |  |\n| --- | --- |\n| Grade | Days |\n| A | 28 |\n\nFriday")
    ]


@pytest.mark.parametrize(("name", "encoding"), [("a.html", "utf-8"), ("a.txt", "utf-8-sig"), ("a", "utf-16")])
def test_a_web_page_gives_its_text_and_no_markup(write, name, encoding):
    assert contents(write(name, PAGE, encoding)) == [Text(PAGE_TEXT)]


def test_every_value_of_a_table_stays_under_its_heading(write):
    table = (
        "<table><tr><th>Site<th>Shift<th>Days<tr><td rowspan=2>Split<td>a|b<td rowspan=3>28"
        "<tr><td>Night<tr><td colspan=2>Rest</table>"
    )
    text = (
        "| Site | Shift | Days |\n| --- | --- | --- |\n| Split | a\\|b | 28 |\n| Split | Night | 28 |\n"
        "| Rest | | 28 |"
    )
    assert contents(write("a.html", table)) == [Text(text)]
    laid_out = f"<table><tr><td><h1>Leave</h1><td>{table}</table>"
    assert contents(write("a.html", laid_out)) == [Text(f"# Leave\n\n{text}")]


def test_a_page_with_a_picture_inside_or_unclosed_tags_is_read_to_its_end(write):
    page = f'<img src="data:{"A" * 11_000_000}">' + "<font>a " * 300 + "<p>end"
    assert contents(write("a.html", page))[0].text.split() == ["a"] * 300 + ["end"]


@pytest.mark.parametrize("code", [CODE, '{"text": "a"}', "<html><?php echo 1 ?>"])
def test_source_code_is_kept_as_written(write, code):
    assert contents(write("a.php", code)) == [Text(code)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.rtf", r"{\rtf1\ansi Hello}", "an RTF file. Save it as .docx"),
        ("a.doc", "Subject: Export\r\nContent-Type: multipart/related\r\n\r\n<html>", "a web archive"),
        ("a.xml", '<?xml version="1.0"?>\n<?mso-application progid="Word.Document"?>', "Office XML"),
        ("a.docx", OLD_OFFICE, "locked Office file"),
        ("a.docx", as_docx(""), "with no text"),
        ("a.docx", as_docx("<w:p>"), "damaged Word document"),
        ("a.pdf", PAGE, "not the .pdf file that its name says"),
        ("a.csv", PAGE, "a web page, as a failed download is"),
        ("a.html", "<div id=app></div><script>draw()</script>", "no text of its own"),
        ("a.html", "<div>" * 5_000 + "a", "nested too deeply"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_file_that_gives_no_text_is_named(write, name, content, message):
    with pytest.raises(InputError, match=f"{name} is .*{message}"):
        read(write(name, content))


def test_a_scan_and_a_locked_pdf_are_told_apart(write, scan):
    with pytest.raises(InputError, match=r"a\.pdf is a PDF with no text, such as a scan"):
        read(write("a.pdf", scan))
    with pytest.raises(InputError, match=r"a\.pdf is a locked PDF"):
        read(write("a.pdf", locked(as_pdf(["Secret."]))))


def test_a_folder_gives_every_document_and_lists_those_with_no_text(write, tmp_path, scan):
    files = {
        "README.md": "About",
        "a.pdf": as_pdf(["One."]),
        "b.docx": as_docx(paragraph("Two.")),
        "c.html": PAGE,
    }
    files |= {
        "c_files/track.js": "track()",
        "d/__init__.py": "",
        "d/e.py": CODE,
        "node_modules/x/x.js": "x()",
    }
    for name, content in (files | {"locked.docx": OLD_OFFICE, "scan.pdf": scan}).items():
        write(name, content)
    *rows, lock, picture = read(tmp_path)
    assert [row.content.text for row in rows] == ["About", "One.", "Two.", PAGE_TEXT, CODE]
    assert isinstance(lock, Skipped) and lock.file.endswith("locked.docx") and "locked" in lock.reason
    assert isinstance(picture, Skipped) and picture.file.endswith("scan.pdf") and "scan" in picture.reason
    assert described(tmp_path).notes == [f"{tmp_path}: passed over c_files, node_modules."]


@pytest.mark.parametrize("ending", ["pptx", "pdf"])
def test_a_folder_of_which_most_is_passed_over_is_refused(write, tmp_path, scan, ending):
    write("README.md", "About")
    write(f"a.{ending}", scan)
    assert read(tmp_path)[0].content == Text("About")
    write(f"b.{ending}", scan)
    with pytest.raises(InputError, match=rf"(?s)2 files, against 1 read.*a\.{ending}.*b\.{ending}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("package.json", PACKAGE),
        ("tsconfig.json", "{\n  /* Strict\n  mode */ 'strict': true\n}"),
        ("tags.json", '["a", "b"]'),
        ("prices.csv", "item,price\na,1\n"),
        ("budget.xls", OLD_OFFICE),
    ],
    ids=lambda value: value if len(value) < 15 else "",
)
def test_a_file_with_no_rows_among_documents_is_passed_over(write, tmp_path, name, content):
    write("README.md", "About")
    write("guide.md", "Guide")
    write(name, content)
    assert contents(tmp_path) == [Text("About"), Text("Guide")]
    assert f"passed over {name}, in which no rows" in described(tmp_path).notes[0]


def test_pictures_and_settings_are_no_loss_unless_they_may_be_the_content(write, tmp_path):
    def folder(name, pages, *others):
        for other in others:
            write(f"{name}/{other}", "{}")
        for page, text in pages.items():
            write(f"{name}/{page}", text)
        return tmp_path / name

    site = folder("site", {"a.html": PAGE}, "img/1.png", "img/2.jpg", "css/a.css", "js/a.js", "a.woff2")
    assert contents(site) == [Text(PAGE_TEXT)]
    assert "passed over a.woff2, css/a.css, img/1.png" in described(site).notes[0]
    readme = "![](Step%201.png) ![](2.png)"
    assert contents(folder("guide", {"README.md": readme}, "Step 1.png", "2.png")) == [Text(readme)]
    program = folder("program", {"a.py": CODE}, "Makefile", "a.yml", "uv.lock", "package.json", ".git/HEAD")
    assert contents(program) == [Text(CODE)]
    for lost in (
        folder("scans", {"notes.txt": "Notes"}, "1.jpg", "2.jpg"),
        folder("album", {"README.md": "About"}, "images/1.jpg", "images/2.jpg"),
        folder("playbooks", {"README.md": "About"}, "a.yml", "b.yml"),
        folder("slides", {"notes.txt": "Notes"}, "media/1.pptx", "media/2.pptx"),
    ):
        with pytest.raises(InputError, match="2 files, against 1 read"):
            read(lost)


def test_a_large_table_with_no_rows_costs_a_program_none_of_its_files(write, tmp_path):
    write("prices.csv", "item,price\n" + "a,1\n" * 99)
    write("a.py", CODE)
    write("b.py", CODE)
    assert contents(tmp_path) == [Text(CODE)] * 2


def test_what_lies_beside_a_data_set_is_not_trained_on(write, tmp_path):
    for name, text in {
        "README.md": "About",
        "LICENSE": "MIT",
        "package.json": PACKAGE,
        "make.py": CODE,
    }.items():
        write(name, text)
    for name in "a.jsonl", "b.json":
        write(name, as_jsonl([{"prompt": "a", "completion": "b"}] * 3))
    assert contents(tmp_path) == [chat("a", "b")] * 6
    assert "passed over LICENSE, README.md, make.py." in described(tmp_path).notes[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": '[{"Ticket": "a", "Reply": "b"}]', "README.md": "About"}, "columns found are 'Ticket'"),
        ({"a.csv": "Ticket,Reply\na,b\n", "make.py": "pass"}, "columns found are 'Ticket'"),
        ({"a.json": '[{"text": "a"}]', "b.json": '[{"text'}, r"b\.json, line 1: not valid JSON"),
        ({"a.jsonl": '{"text": "a"}', "b.jsonl": "version https://git-lfs"}, "Git LFS pointer"),
    ],
)
def test_faulty_data_in_a_folder_is_still_refused(write, tmp_path, files, message):
    for name, content in files.items():
        write(name, content)
    with pytest.raises(InputError, match=message):
        read(tmp_path)
