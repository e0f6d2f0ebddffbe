"""`keeptune report`: the report of a finished command, from its stored figures and with no model."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keeptune.jobs.examples import report as examples
from keeptune.jobs.examples.records import AlternateResult, RankResult
from keeptune.jobs.facts import report as facts
from keeptune.jobs.facts.records import FactsFolder, FactsResult, PeriodsResult
from keeptune.jobs.inspect import report as inspect
from keeptune.jobs.inspect.records import InspectionFolder
from keeptune.jobs.study import report as study
from keeptune.jobs.study.records import StudyFolder
from keeptune.jobs.sweep import report as sweep
from keeptune.jobs.sweep.records import SweepFolder, SweepResult
from keeptune.jobs.tasks import report as tasks
from keeptune.jobs.tasks.records import SequencesResult, TasksFolder
from keeptune.reporting.privacy import without_answers
from keeptune.reporting.report import Report, page_path, write_page
from keeptune.reporting.run import run_report, summary
from keeptune.runs.folder import ResultFolder, RunFolder
from keeptune.runs.records import RunData

# By command: how to read its folder, and how to build the report. Any other folder is a run's.
_KINDS: dict[str | None, tuple[Callable[[Path], Any], Callable[..., Report]]] = {
    "sweep": (lambda path: SweepFolder(path).stored(), sweep.build_report),
    "inspect": (lambda path: InspectionFolder(path).inspection(), inspect.build_report),
    "study": (lambda path: StudyFolder(path).study(), study.build_report),
    "facts run": (lambda path: FactsFolder(path).read(FactsResult), facts.build_report),
    "facts periods": (lambda path: FactsFolder(path).read(PeriodsResult), facts.build_report),
    "tasks add": (lambda path: TasksFolder(path).tasks(), tasks.build_report),
    "tasks run": (lambda path: TasksFolder(path).read(SequencesResult), tasks.build_report),
    "examples rank": (lambda path: ResultFolder(path).read(RankResult), examples.build_report),
    "examples alternate": (lambda path: ResultFolder(path).read(AlternateResult), examples.build_report),
}
_RUN = lambda path: RunFolder(path).run_data(), run_report


def report(
    run: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None, text: bool = True
) -> Any:
    """Write a folder's page again, to `out` or else to its report.html, and return its command's result."""
    folder = RunFolder(run)
    read, build = _KINDS.get(folder.manifest().command if folder.started else None, _RUN)
    stored = read(folder.path)
    page = page_path(folder.report if out is None else out)
    # The user's wish at the time of the run still holds.
    text = text and folder.manifest().settings.get("text", True)
    write_page(page, build(stored, text=text).html())
    if isinstance(stored, SweepResult):
        return SweepFolder(run).sweep()
    if not isinstance(stored, RunData):
        return stored
    return stored.result if text else without_answers(stored.result)


def report_of(result: Any) -> Report:
    """For the terminal, from what `report` returned."""
    return _KINDS[result.command][1](result) if result.command in _KINDS else summary(result)
