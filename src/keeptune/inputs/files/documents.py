"""Plain text, PDF, Word and HTML as documents. Headings, lists, tables and code become Markdown.

One long text is cut into pieces, so that it streams and some of it can be held out.
"""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import IO, Any

from keeptune.errors import first_line, listed
from keeptune.inputs.files import limits, streams
from keeptune.inputs.files.records import Reading, Record, Records, Unreadable

LONGEST_PIECE = 4_000
SHORTEST_PIECE = 1_000
WHOLE_FILE_IN_FOLDER = 100_000

# Greedy, so each finds its last occurrence: a blank line, a line end, a space.
_CUTS = [re.compile(rf".*{cut}", re.DOTALL) for cut in (r"\n[^\S\n]*\n", r"\n", r"\s")]
_LEADING_BLANK_LINES = re.compile(r"\s*\n")

# Scanners stamp their name or a page number on the picture.
_STAMP_CHARACTERS = 80
# PDFium puts these in place of the hyphen and the line end within a word.
_WORD_BREAKS = dict.fromkeys([0x02, 0xFFFE])

_NOT_CONTENT = (
    "head > *, script, style, template, noscript, svg, nav, [hidden], "
    '[style*="display:none" i], [style*="display: none" i]'
)
# The converter would run the words of these together.
_OTHER_BLOCKS = (
    "header, footer, main, aside, address, center, details, summary, figure, form, legend, option, button"
)
_ONLY_THEIR_TEXT = ["a", "img", "video", "b", "strong", "i", "em"]


def read(text: IO[str], reading: Reading, *, in_folder: bool) -> Records:
    line = last_filled = 1
    for piece in _pieces(text, WHOLE_FILE_IN_FOLDER if in_folder else LONGEST_PIECE):
        if document := piece.removesuffix("\x1a").rstrip():
            blank = _LEADING_BLANK_LINES.match(document)
            start = blank.end() if blank else 0
            yield Record(line + piece.count("\n", 0, start), {"text": document[start:], "file": reading.file})
            last_filled = line + document.count("\n")
        line += piece.count("\n")
        if line - last_filled > limits.BLANK_LINES:
            raise limits.too_many_blanks(reading.file, line)


def _pieces(text: IO[str], keep_whole: int) -> Iterator[str]:
    """Pieces that join up to exactly the text."""
    rest = text.read(keep_whole + 1)
    if len(rest) > keep_whole:
        while True:
            more = text.read(streams.CHUNK)
            rest, start = rest + more, 0
            while len(rest) - start > LONGEST_PIECE:
                end = _cut(rest, start)
                yield rest[start:end]
                start = end
            rest = rest[start:]
            if not more:
                break
    yield rest


def _cut(text: str, start: int) -> int:
    for cut in _CUTS:
        if match := cut.match(text, start + SHORTEST_PIECE, start + LONGEST_PIECE):
            return match.end()
    return start + LONGEST_PIECE


def pdf_text(file: IO[bytes], reading: Reading) -> str:
    """The text as PDFium extracts it. Pictures of text are not read."""
    import pypdfium2

    pages, scanned = [], []
    try:
        with closing(pypdfium2.PdfDocument(file)) as document:
            for index in range(len(document)):
                with closing(document[index]) as page:
                    words = page.get_textpage().get_text_range().translate(_WORD_BREAKS).strip()
                    if len(words) <= _STAMP_CHARACTERS and _pictured_share(page) > (0.5 if words else 0):
                        scanned.append(str(index + 1))
                    pages.append(words)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise Unreadable(reading.file, "a locked PDF. Save a copy with no password") from None
        raise Unreadable(reading.file, f"a damaged PDF ({first_line(error)}). Export it again") from None
    if len(scanned) == len(pages) or not any(pages):
        raise Unreadable(reading.file, "a PDF with no text, such as a scan. Run text recognition (OCR) on it")
    if scanned:
        reading.note(
            f"the pictures that fill page{'s' * (len(scanned) > 1)} {listed(scanned, 12)} are not read. "
            "If they are scans, run text recognition (OCR) on the file."
        )
    return "\n\n".join(filter(None, pages))


def _pictured_share(page: Any) -> float:
    import pypdfium2

    boxes = (one.get_bounds() for one in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return area / max(1.0, page.get_width() * page.get_height())


def html_text(html: str, reading: Reading) -> str:
    if text := _markdown(html, reading.file):
        return text
    raise Unreadable(reading.file, "a web page with no text of its own. Open it, and print it to a PDF")


def word_text(file: IO[bytes], reading: Reading) -> str:
    import mammoth

    try:
        converted = mammoth.convert_to_html(
            file, convert_image=lambda _: [], include_embedded_style_map=False
        )
    except Exception as error:  # Damage surfaces as whatever the zip or XML code happens to raise.
        raise Unreadable(
            reading.file, f"a damaged Word document ({first_line(error)}). Save it again"
        ) from None
    if any("oMath" in one.message or "altChunk" in one.message for one in converted.messages):
        reading.note("its equations or embedded documents are not read. To keep them, save it as a PDF.")
    if text := _markdown(converted.value, reading.file):
        return text
    raise Unreadable(reading.file, "a Word document with no text. If it holds scans, run OCR on them")


def _markdown(html: str, file: str) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    # It warns of pages that look like XML, or like a file's name.
    with warnings.catch_warnings(action="ignore"):
        page = BeautifulSoup(html, "lxml")
    for element in page.select(_NOT_CONTENT):
        element.extract()
    for element in page.select(_OTHER_BLOCKS):
        element.name = "div"
    for table in page.select("table"):
        _flatten_table(table)
        _mark_side_headers(table, page)
    converter = MarkdownConverter(
        strip=_ONLY_THEIR_TEXT,
        heading_style="atx",
        bullets="-",
        escape_asterisks=False,
        escape_underscores=False,
        sup_symbol="<sup>",  # or ten squared would read 102
        table_infer_header=True,
        wrap=True,
        wrap_width=None,
    )
    try:
        return converter.convert_soup(page).strip()
    except RecursionError:
        raise Unreadable(file, "nested too deeply to read. Open it, and print it to a PDF") from None


def _flatten_table(table: Any) -> None:
    """Expand cells that span rows, and unwrap nested tables. Markdown has neither, and would shift values."""
    if table.find("table"):
        # It lays out a page, or groups other tables.
        for element in table.find_all(["thead", "tbody", "tfoot", "tr", "td", "th"]):
            if element.find_parent("table") is table:
                element.name = "div"
        table.name = "div"
        return
    above: dict[int, tuple[Any, int]] = {}  # by column, a cell that spans rows, and the row where it ends
    for number, row in enumerate(table.find_all("tr")):
        waiting, column = row.find_all(["td", "th"], recursive=False)[::-1], 0
        while waiting or number < above.get(column, (None, 0))[1]:
            cell, end = above.get(column, (None, 0))
            if number < end:
                cell = copy.copy(cell)
            else:
                cell = waiting.pop()
                above[column] = cell, number + _span(cell, "rowspan")
                for text in [text for text in cell.strings if "|" in text]:
                    text.replace_with(text.replace("|", r"\|"))
            row.append(cell)
            column += _span(cell, "colspan")


def _mark_side_headers(table: Any, page: Any) -> None:
    """Markdown takes the first row for the header, so a table with headers at its side gets an empty one."""
    rows = [row.find_all(["td", "th"]) for row in table.select("tr") if table.name == "table"]
    # A row of one cell is a title.
    first = next((cells for cells in rows if cells[1:]), None)
    if not first or first[0].find_parent("thead"):
        return
    # Two unmarked columns may be either. Read as pairs, a header says little, and nothing is false.
    pairs = max(map(len, rows)) == 2 and first[0].text.strip()
    if not (pairs or _is_label(first[0])):
        return
    if not any(cell.text.strip() and not _is_label(cell) for cell in first):
        return
    for cells in rows:
        # A form has several labels in a row, each before its value.
        if len(cells) % 2 == 0 and all(map(_is_label, cells[::2])):
            for at in range(len(cells) - 2, 0, -2):
                cells[0].parent.insert_after(pair := page.new_tag("tr"))
                pair.extend(cells[at : at + 2])
    table.tr.insert_before(header := page.new_tag("tr"))
    header.extend([page.new_tag("th") for _ in range(max(len(row("td") + row("th")) for row in table("tr")))])


def _is_label(cell: Any) -> bool:
    """Word has no header cells at the side, so there they are bold or end in a colon."""
    texts = [text for text in cell.strings if text.strip()]
    bold = all(text.find_parent(["b", "strong"]) for text in texts)
    return bool(texts) and (cell.name == "th" or bold or texts[-1].rstrip().endswith(":"))


def _span(cell: Any, name: str) -> int:
    given = cell.get(name, "").strip()
    return max(1, int(given)) if given.isdecimal() and len(given) < 4 else 1
