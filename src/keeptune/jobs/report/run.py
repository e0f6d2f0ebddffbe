"""`keeptune report`: the page of a finished command, from its stored figures and with no model."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keeptune.errors import InputError
from keeptune.jobs.examples.records import AlternateResult, RankResult
from keeptune.jobs.examples.report import render_alternation, render_ranking
from keeptune.jobs.facts.records import FactsFolder, FactsResult, PeriodsResult
from keeptune.jobs.facts.report import render_facts, render_periods
from keeptune.jobs.inspect.records import InspectionFolder
from keeptune.jobs.inspect.report import render_inspection
from keeptune.jobs.study.records import StudyFolder, StudyResult
from keeptune.jobs.study.report import render_study
from keeptune.jobs.sweep.records import SweepFolder, SweepResult
from keeptune.jobs.sweep.report import render_sweep
from keeptune.jobs.tasks.records import SequencesResult, TasksFolder
from keeptune.jobs.tasks.report import render_sequences, render_tasks
from keeptune.reporting.page import render_page
from keeptune.reporting.sharing import without_answers
from keeptune.runs.atomic import write_text
from keeptune.runs.folder import ResultFolder, RunFolder
from keeptune.runs.records import RunData

# How to read a folder, and how to render what it holds.
_Kind = tuple[Callable[[Path], Any], Callable[..., str]]


def _study_page(study: StudyResult, text: bool) -> str:
    """It holds no text of any row, but paths and warnings can give a private name away."""
    private = {"model": "The model", "data": dict.fromkeys(study.data, "left out"), "warnings": []}
    return render_study(study if text else study.model_copy(update=private))


_RUN: _Kind = lambda path: RunFolder(path).evidence(), render_page
_OTHERS: dict[str | None, _Kind] = {
    "sweep": (lambda path: SweepFolder(path).stored(), render_sweep),
    "tasks add": (lambda path: TasksFolder(path).tasks(), render_tasks),
    "tasks run": (lambda path: TasksFolder(path).read(SequencesResult), render_sequences),
    "examples rank": (lambda path: ResultFolder(path).read(RankResult), render_ranking),
    "examples alternate": (lambda path: ResultFolder(path).read(AlternateResult), render_alternation),
    "inspect": (lambda path: InspectionFolder(path).inspection(), render_inspection),
    "study": (lambda path: StudyFolder(path).study(), _study_page),
    "facts run": (lambda path: FactsFolder(path).read(FactsResult), render_facts),
    "facts periods": (lambda path: FactsFolder(path).read(PeriodsResult), render_periods),
}


def report(
    run: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None, text: bool = True
) -> Any:
    """Write a folder's page again, to `out` or else to its report.html, and return its command's result."""
    folder = RunFolder(run)
    read, render = _OTHERS.get(folder.manifest().command if folder.started else None, _RUN)
    stored = read(folder.path)
    page = page_path(folder.report if out is None else out)
    # The user's wish at the time of the run still holds.
    text = text and folder.manifest().settings.get("text", True)
    write_page(page, render(stored, text=text))
    if isinstance(stored, SweepResult):
        return SweepFolder(run).sweep()
    if not isinstance(stored, RunData):
        return stored
    return stored.result if text else without_answers(stored.result)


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
