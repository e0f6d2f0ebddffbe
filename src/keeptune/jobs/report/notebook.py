"""A result as a notebook shows it: its report, with the charts first."""

import io
from contextlib import suppress
from dataclasses import replace
from importlib import import_module

from rich.console import Console

from keeptune.errors import InputError
from keeptune.reporting.blocks import Block, Box, Figure, HeatMap, Section, flatten
from keeptune.reporting.report import Report
from keeptune.reporting.run import run_report
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Record, Result, RunData

# What the jobs' functions return. Their parts have no report of their own.
_RESULTS = {
    "data": ["Preview"],
    "examples": ["RankResult", "PruneResult", "AlternateResult"],
    "facts": ["FactsResult", "PeriodsResult", "ScorerResult", "Shading", "BuiltSets"],
    "inspect": ["InspectResult"],
    "push": ["Upload"],
    "study": ["StudyResult", "StudyOutline"],
    "sweep": ["SweepResult"],
    "tasks": ["TasksResult", "SequencesResult"],
}
# A frame keeps the page's styles and the notebook's apart, and its sandbox lets nothing run.
_FRAME = (
    '<iframe sandbox title="keeptune report" srcdoc="{}" '
    'style="width: 100%; height: 68rem; border: 1px solid #8884; resize: vertical"></iframe>'
)


def html(record: Record) -> str | None:
    """None where there is no page, and the notebook then shows the text."""
    report = _report(record)
    if not (report and report.command):
        return None
    body = sorted(flatten(report.body, "page"), key=lambda block: not _has_chart(block))
    return _FRAME.format(replace(report, body=body).html().replace("&", "&amp;").replace('"', "&quot;"))


def text(record: Record) -> str:
    """What the command prints."""
    if not (report := _report(record)):
        return repr(record)
    printed = io.StringIO()
    Console(file=printed, width=100, force_jupyter=False, color_system=None).print(report)
    return printed.getvalue().rstrip()


def _report(record: Record) -> Report | None:
    if isinstance(record, Result):
        return run_report(_with_curves(record))
    for job, names in _RESULTS.items():
        if type(record).__name__ in names:
            return import_module(f"keeptune.jobs.{job}.report").build_report(record)
    return None


def _with_curves(result: Result) -> RunData:
    """The scored rows stay in the folder: notebooks are shared, and would carry their text along."""
    if result._origin.folder:
        with suppress(InputError):  # the folder may be gone by now, or hold another run
            if (stored := RunFolder(result._origin.folder).run_data()).result.probes == result.probes:
                return RunData(result=result, log=stored.log, curve=stored.curve)
    return RunData(result=result)


def _has_chart(block: Block) -> bool:
    if isinstance(block, Section | Box):
        return any(map(_has_chart, flatten(block.content, "page")))
    return isinstance(block, Figure | HeatMap)
