"""Reading a report as its user would."""

import io
import re

from markupsafe import Markup
from rich.console import Console


def printed(report, width=80, **options):
    console = Console(file=io.StringIO(), width=width, **{"force_terminal": False} | options)
    console.print(report)
    return console.file.getvalue()


def squeezed(text):
    return " ".join(text.split())


def words(html, section=None):
    """The text of a page, or of one of its sections. Cells and other blocks are a space apart."""
    if section:
        html = re.search(f'(?s)<section id="{section}">.*?</section>', html)[0]
    html = re.sub(r"(?s)<(head|svg)\b.*?</\1>", "", html)
    return Markup(html.replace("><", "> <")).striptags()
