"""The `tasks` commands in the terminal. Laid out for 80 columns, in plain ASCII."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from keeptune.jobs.sweep.report import sentences
from keeptune.jobs.tasks.records import SequencesResult, TasksResult
from keeptune.jobs.tasks.report import added, figures, findings
from keeptune.reporting.formats import count
from keeptune.reporting.terminal import figure_table, safe_text, spaced


def tasks_summary(result: TasksResult | SequencesResult) -> RenderableType:
    """The warnings are left out: they were printed as they arose."""
    return _model(result) if isinstance(result, TasksResult) else _sequences(result)


def _model(result: TasksResult) -> RenderableType:
    lines = [
        ("New task", added.lesson(result.tasks[-1])),
        ("Draws on", added.sources(result)),
        ("Old tasks", added.old_tasks(result)),
        ("Capacity", added.capacity(result)),
    ]
    return spaced([safe_text(added.headline(result), "bold"), _task_table(result), sentences(lines)])


def _task_table(result: TasksResult) -> Table:
    masked = result.tasks[-1].free is not None
    table = figure_table("Task", ["Labels", "Rows", "Accuracy", "Macro-F1", *["Free"] * masked])
    for task in result.tasks:
        scores = (task.score.accuracy, task.score.macro_f1) if task.score else ()
        table.add_row(
            safe_text(task.name),
            f"{len(task.labels):,}",
            f"{task.rows:,}",
            *([*map(figures.points, scores)] or ["n/a", "n/a"]),
            *["(grew) " * task.grew + added.free(task)] * masked,
            style="bold" if task is result.tasks[-1] else "",
        )
    return table


def _sequences(result: SequencesResult) -> RenderableType:
    lines = [
        ("Tasks", findings.sizes(result)),
        ("Result", " ".join(findings.support(result))),
        *(("Note", note) for note in findings.caveats(result)),
    ]
    table = Group(_method_table(result), Text(_key(result), "dim"))
    return spaced([table, sentences(lines), safe_text(findings.headline(result), "bold")])


def _method_table(result: SequencesResult) -> Table:
    """Six figures with their margins do not fit in one line."""
    table = figure_table("Method", figures.HEADINGS)
    for standing in figures.ranked(result):
        cells = figures.cells(standing, "macro_f1")
        name = standing.method + "*" * figures.is_upper_bound(standing)
        table.add_row(safe_text(name), *(cell.text for cell in cells))
        if standing.runs > 1:
            table.add_row(f"  {count(standing.runs, 'run')}", *(cell.margin for cell in cells), style="dim")
    return table


def _key(result: SequencesResult) -> str:
    optional = {
        "+/- is the 95% interval over runs.": any(one.runs > 1 for one in result.standings),
        "* is an upper bound.": any(map(figures.is_upper_bound, result.standings)),
    }
    units = "In points: the final means over tasks, then four figures of macro-F1. n/a is undefined."
    opening = " ".join([units, *filter(optional.get, optional), figures.NOTATION])
    return "\n".join([opening, *(f"{name}: {formula}." for name, formula in figures.FORMULAS.items())])
