"""`keeptune report`: the report of a finished run, from its stored scores and with no model."""

import os
from pathlib import Path

from keeptune.errors import InputError
from keeptune.reporting.page import render_page
from keeptune.reporting.sweep import render_sweep
from keeptune.runs.atomic import write_text
from keeptune.runs.records import Result
from keeptune.runs.sweep import SweepFolder, SweepResult


def report(
    run: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None, text: bool = True
) -> Result | SweepResult:
    """Write a run's or sweep's page again, to `out` or else to its report.html, and return its result."""
    folder = SweepFolder(run)
    stored = folder.sweep() if folder.holds_sweep else folder.evidence()
    page = folder.report if out is None else Path(out).expanduser()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(
            f"--out is the page to write, so it cannot be {page}. Give a name that ends in .html."
        )
    # The user's wish at the time of the run still holds.
    text = text and folder.manifest().settings.get("text", True)
    if isinstance(stored, SweepResult):
        html = render_sweep(stored, text=text)
    else:
        html = render_page(stored, text=text)
    try:
        write_text(page, html)
    except OSError as error:
        raise InputError(
            f"Cannot write {page}: {error.strerror}. Choose another place with --out."
        ) from error
    if isinstance(stored, SweepResult):
        return stored
    return stored.result if text else stored.result.model_copy(update={"answers": []})
