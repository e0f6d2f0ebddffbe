"""`keeptune report`: the report of a finished run, from its stored scores and with no model."""

import os
from pathlib import Path

from keeptune.errors import InputError
from keeptune.reporting.page import render_page
from keeptune.runs.atomic import write_text
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Result


def report(
    run: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None, text: bool = True
) -> Result:
    """Write the run's page again, to `out` or else to its own report.html, and return its result."""
    folder = RunFolder(run)
    evidence = folder.evidence()
    page = folder.report if out is None else Path(out).expanduser()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(
            f"--out is the page to write, so it cannot be {page}. Give a name that ends in .html."
        )
    # The user's wish at the time of the run still holds.
    text = text and folder.manifest().settings.get("text", True)
    try:
        write_text(page, render_page(evidence, text=text))
    except OSError as error:
        raise InputError(
            f"Cannot write {page}: {error.strerror}. Choose another place with --out."
        ) from error
    return evidence.result
