"""`keeptune report`: the page of a finished command, from its stored figures and with no model."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keeptune.errors import InputError
from keeptune.reporting.inspection import render_inspection
from keeptune.reporting.page import render_page
from keeptune.reporting.sweep import render_sweep
from keeptune.runs.atomic import write_text
from keeptune.runs.folder import RunFolder
from keeptune.runs.inspection import InspectionFolder, InspectResult
from keeptune.runs.records import Evidence, Result
from keeptune.runs.sweep import SweepFolder, SweepResult

# How to read a folder, and how to render what it holds.
_Kind = tuple[Callable[[Path], Any], Callable[..., str]]

_RUN: _Kind = lambda path: RunFolder(path).evidence(), render_page
_OTHERS: dict[str | None, _Kind] = {
    "sweep": (lambda path: SweepFolder(path).sweep(), render_sweep),
    "inspect": (lambda path: InspectionFolder(path).inspection(), render_inspection),
}


def report(
    run: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None, text: bool = True
) -> Result | SweepResult | InspectResult:
    """Write a folder's page again, to `out` or else to its report.html, and return its result."""
    folder = RunFolder(run)
    read, render = _OTHERS.get(folder.manifest().command if folder.started else None, _RUN)
    stored = read(folder.path)
    page = folder.report if out is None else Path(out).expanduser()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(
            f"--out is the page to write, so it cannot be {page}. Give a name that ends in .html."
        )
    # The user's wish at the time of the run still holds.
    text = text and folder.manifest().settings.get("text", True)
    html = render(stored, text=text)
    try:
        write_text(page, html)
    except OSError as error:
        raise InputError(
            f"Cannot write {page}: {error.strerror}. Choose another place with --out."
        ) from error
    if not isinstance(stored, Evidence):
        return stored
    return stored.result if text else stored.result.model_copy(update={"answers": []})
