"""A report, and its rendering as an HTML page, in the terminal and as CSV."""

import csv
import io
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from rich.console import RenderableType

from keeptune.errors import InputError
from keeptune.reporting import formats, terminal
from keeptune.reporting.blocks import Content, Paragraph, flatten
from keeptune.runs.atomic import write_text

_FORMULA_STARTS = "=", "+", "-", "@"


@dataclass(frozen=True)
class Report:
    """`html()` gives the page, and a rich console prints it."""

    headline: str
    lead: Content = None  # what the headline rests on
    body: Content = None

    # On the page:
    command: str = ""
    subject: Sequence[str] = ()  # the words beside the command, such as a model, "on" and its data
    title: str = ""  # of the browser's tab, if not the headline
    warnings: Sequence[str] = ()  # the terminal printed them as they arose
    warnings_about: str = ""
    # It defines the macros `style` and `glossary`, and those of any `Custom` block.
    template: str = "reporting/templates/run.jinja"
    glossary: dict[str, Any] = field(default_factory=dict)  # the arguments of that macro

    # In the terminal:
    tone: formats.Tone = "flat"
    headline_last: bool = False  # with its lead, so that a long table does not scroll them away
    paths: dict[str, Path] = field(default_factory=dict)  # by label, after those that the command wrote
    postscript: str = ""  # printed last and unwrapped, so that it can be copied

    def html(self) -> str:
        """One file that needs no network and no script."""
        return _templates().get_template("reporting/templates/page.jinja").render(report=self)

    def __rich__(self) -> RenderableType:
        verdict = [Paragraph(self.headline, style="headline", tone=self.tone), self.lead]
        return terminal.render([self.body, verdict] if self.headline_last else [verdict, self.body])


def _finalize(value: object) -> object:
    plain = isinstance(value, str) and not isinstance(value, Markup)
    return formats.printable(str(value).replace("\r\n", "\n")) if plain else value


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("keeptune", ""),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(formats=formats, flatten=flatten)
    environment.filters.update(
        counted=formats.count,
        typeset=lambda text: text if isinstance(text, Markup) else formats.typeset(text),
    )
    return environment


def page_path(out: str | os.PathLike[str]) -> Path:
    page = Path(out).expanduser()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(
            f"--out is the page to write, so it cannot be {page}. Give a name that ends in .html."
        )
    return page


def write_page(page: Path, html: str) -> None:
    try:
        write_text(page, html)
    except OSError as error:
        raise InputError(
            f"Cannot write {page}: {error.strerror}. Choose another place with --out."
        ) from error


def to_csv(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Numbers keep all their digits, None is an empty cell, and lists and mappings become JSON."""

    def cell(value: object) -> object:
        if isinstance(value, dict | list | tuple):
            value = json.dumps(value, ensure_ascii=False, default=str)
        return inert(value) if isinstance(value, str) else value

    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(cell, headings))
    writer.writerows(map(cell, row) for row in rows)
    return buffer.getvalue()


def inert(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    cell = formats.printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell
