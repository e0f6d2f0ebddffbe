"""The text of a web page or a Word document. Headings, lists, tables and code become Markdown."""

import copy
import warnings
from typing import IO, Any

from keeptune.errors import first_line
from keeptune.inputs.files.records import Reading, Unreadable

_NOT_CONTENT = (
    "head > *, script, style, template, noscript, svg, nav, [hidden], "
    '[style*="display:none" i], [style*="display: none" i]'
)
# The converter would run the words of these together.
_OTHER_BLOCKS = (
    "header, footer, main, aside, address, center, details, summary, figure, form, legend, option, button"
)
_ONLY_THEIR_TEXT = ["a", "img", "video", "b", "strong", "i", "em"]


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
        _square(table)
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


def _square(table: Any) -> None:
    """Markdown has no cells that span rows or hold tables, and would put values under the wrong heading."""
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


def _span(cell: Any, name: str) -> int:
    given = cell.get(name, "").strip()
    return max(1, int(given)) if given.isdecimal() and len(given) < 4 else 1
