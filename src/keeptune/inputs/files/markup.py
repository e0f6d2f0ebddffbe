"""The text of a web page or a Word document. Headings, lists, tables and code become Markdown."""

import warnings
from typing import IO

from keeptune.errors import first_line
from keeptune.inputs.files.records import Reading, Unreadable

_NOT_CONTENT = (
    "head > *, script, style, template, noscript, svg, nav, [hidden], "
    '[style*="display:none" i], [style*="display: none" i]'
)
# The converter would run the words of these together.
_OTHER_BLOCKS = "header, footer, main, aside, address, center, details, summary, figure, form, legend, option"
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
