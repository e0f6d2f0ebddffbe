"""The reports of `tasks add` and `tasks run`."""

import json
import math
from typing import Any, Literal

from keeptune.jobs.tasks import findings
from keeptune.jobs.tasks.records import Figures, Matrix, Sequence, SequencesResult, TasksResult
from keeptune.progress import duration
from keeptune.reporting.blocks import (
    Box,
    Cell,
    Column,
    Content,
    Custom,
    Details,
    Heading,
    HeatMap,
    Notice,
    Paragraph,
    Patch,
    Row,
    Section,
    Table,
    in_terminal,
    marked,
    on_page,
    settings_section,
    table_key,
)
from keeptune.reporting.formats import bracketed, count, interval_tone, points, signed, those_that_apply
from keeptune.reporting.privacy import shareable
from keeptune.reporting.report import Report
from keeptune.runs.records import Estimate

_TEMPLATE = "jobs/tasks/report.jinja"
_Metric = Literal["macro_f1", "accuracy"]
_METRICS: dict[_Metric, str] = {"macro_f1": "Macro-F1", "accuracy": "Accuracy"}
_FORMULAS = {
    "Learned": "the mean over tasks of R[j][j]",
    "Forgetting": "the mean over j < T of the best score before T, minus R[T][j]",
    "Backward": "the mean over j < T of R[T][j] - R[j][j]",
    "Forward": "the mean over j > 1 of R[j][j], minus task j's score by the method separate",
}
_NOTATION = "R[i][j] is the score on task j after stage i, and T is the last stage."
_LABELS = {"epochs": "Epochs", "batch_size": "Batch size", "max_length": "Tokens a row"}
_TRAINED = {
    "adapter": "plug-ins in the encoder",
    "full": "the whole encoder",
    "frozen": "a plug-in after the frozen encoder",
}


def render_tasks(result: TasksResult, text: bool = True) -> str:
    return build_report(result, text=text).html()


def render_sequences(result: SequencesResult, text: bool = True) -> str:
    return build_report(result, text=text).html()


def build_report(result: TasksResult | SequencesResult, *, text: bool = True) -> Report:
    """With `text=False` it holds no directories, warnings or names of labels."""
    if isinstance(result, TasksResult):
        return _model(result if text else shareable(result), text)
    return _sequences(result if text else shareable(result, "source"))


def _model(result: TasksResult, text: bool) -> Report:
    design, capacity, names = result.design, findings.capacity(result), [task.name for task in result.tasks]
    shares = [[task.draws_on.get(name) for name in names] for task in result.tasks]
    draws = _draws_on(names, shares, result.reliance, titled=False)
    safe = findings.keeps_old_tasks(result)
    old = Notice("", findings.old_tasks(result), tone="flat" if safe else "unsure", label="Old tasks")
    content = [
        on_page(old),
        _tasks(result, text),
        in_terminal(Paragraph(findings.sources(result), "Draws on"), old),
        Paragraph(capacity, "Capacity", "notes"),
    ]
    settings = [
        ("Model", result.model),
        ("Method", result.method),
        ("Trains", _TRAINED[design.encoder] + ", and its layer norms" * design.norms),
        *([("Plug-in width", count(design.width, "hidden unit"))] if design.encoder != "full" else []),
        *_settings({"max_length": result.max_length} | result.settings),
    ]
    return Report(
        findings.added(result),
        lead=Paragraph(findings.trained_on(result.tasks[-1], text)),
        body=[
            Section(count(len(names), "task"), content, id="tasks"),
            Section("What each task draws on", Box("maps", draws), id="draws"),
            settings_section("The model", settings),
        ],
        command="tasks add",
        subject=[result.method, "on", result.model],
        warnings=result.warnings,
        template=_TEMPLATE,
        glossary={"page": "add", "draws": draws, "capacity": capacity},
    )


def _tasks(result: TasksResult, text: bool) -> Table:
    columns: list[str | Column] = [
        *("Task", "Labels", "Rows"),
        Column("Held out", only="page"),
        *("Accuracy", "Macro-F1"),
        Column("Training", only="page"),
        Column("Free after it", "Free", when=result.tasks[-1].free is not None),
    ]
    rows = []
    for number, task in enumerate(result.tasks, 1):
        score, free = task.score, findings.free(task)
        scores = ("none", "n/a", "n/a")
        if score:
            scores = f"{score.rows:,}", points(score.accuracy), points(score.macro_f1)
        cells: list[str | Cell] = [
            Cell(task.name, note=findings.labels(task) if text else ""),
            f"{len(task.labels):,}",
            Cell(f"{task.rows:,}", note="pairs" * task.pairs),
            *scores,
            duration(task.seconds),
            Cell(free, tags=["grew"] * task.grew, short="(grew) " * task.grew + free),
        ]
        rows.append(Row(cells, style="chosen" if number == len(result.tasks) > 1 else "", number=number))
    return Table(columns, rows)


def _sequences(result: SequencesResult) -> Report:
    scored = findings.scored_rows(result)
    repeated = any(one.runs > 1 for one in result.standings)
    optional = {
        "+/- is the 95% interval over runs.": repeated,
        "* is an upper bound.": any(map(findings.is_upper_bound, result.standings)),
    }
    units = "In points: the final means over tasks, then four figures of macro-F1. n/a is undefined."
    methods = [
        _methods(result, "macro_f1"),
        table_key(units, *those_that_apply(optional), _NOTATION),
        [table_key(f"{name}: {formula}.") for name, formula in _FORMULAS.items()],
        Details("Learning, forgetting and transfer by accuracy", _methods(result, "accuracy")),
        in_terminal(Paragraph(findings.sizes(result), "Tasks")),
        Notice("", items=findings.caveats(result), label="Note"),
    ]
    intro = marked(
        'In points out of 100, on {}.{} n/a is undefined, which is not zero. <a href="#reading">The '
        "formulas</a> are below.",
        scored,
        " Under a mean is its 95% interval over runs." * repeated,
    )
    sizes = [[name, *(f"{rows:,}" for rows in size)] for name, size in result.sizes.items()]
    settings = _settings({name: value for name, value in result.settings.items() if name != "dev"})
    about = [("Model", result.model), ("Tasks", result.source), ("Scored on", scored)]
    draws = any(run.reliance for run in result.runs)
    return Report(
        findings.headline(result),
        lead=Paragraph(" ".join(findings.support(result))),
        body=[
            Section("The methods", methods, intro, "methods"),
            on_page(
                lambda: _stages(result),
                Section(
                    "The tasks", Table(["Task", "Training rows", scored.capitalize()], sizes), id="sizes"
                ),
            ),
            settings_section("The run", [*about, *settings]),
        ],
        command="tasks run",
        subject=[result.model, "on", result.source],
        warnings=result.warnings,
        template=_TEMPLATE,
        glossary={"page": "run", "draws": draws, "notation": _NOTATION, "formulas": _FORMULAS},
        headline_last=True,
    )


def _methods(result: SequencesResult, metric: _Metric) -> Table:
    """Both final scores, and the other figures in `metric`."""
    transfer = f"{_METRICS[metric]}: learning and transfer"
    columns = [
        Column("Method"),
        *(Column(name, group="Final") for name in ("Accuracy", "Macro-F1")),
        *(Column(name, group=transfer, apart=name == "Learned") for name in _FORMULAS),
        Column("Runs", apart=True, only="page"),
        Column("Time a run", only="page"),
    ]
    rows = []
    for place, one in enumerate(findings.ranked(result), 1):
        own: Figures = getattr(one, metric)
        bound = findings.is_upper_bound(one)
        cells: list[str | Cell] = [
            Cell(
                one.method,
                note="upper bound" * bound,
                link=f"#method-{place}",
                short=one.method + "*" * bound,
                dim=f"\n  {one.runs:,} runs" * (one.runs > 1),
            ),
            *map(_mean, (one.accuracy.final, one.macro_f1.final, own.learned, own.forgetting)),
            *(_mean(mean, transfer=True) for mean in (own.backward, own.forward)),
            str(one.runs),
            duration(one.seconds),
        ]
        rows.append(Row(cells, style="control" if bound else ""))
    return Table(columns, rows, id=metric)


def _mean(mean: Estimate | None, transfer: bool = False) -> Cell:
    """Transfer has a sign, and above zero is good. Six figures and their margins do not fit in one line."""
    if mean is None:
        return Cell("n/a")

    def write(value: float) -> str:
        return signed(100 * value, 1) if transfer else points(value)

    ends, tone = mean.interval, interval_tone(findings.bounds(mean)) if transfer else "flat"
    margin = f"\n+/-{points((ends[1] - ends[0]) / 2)}" if ends else ""
    return Cell(write(mean.value), None if tone == "flat" else tone, note=bracketed(ends, write), dim=margin)


def _stages(result: SequencesResult) -> Section:
    # The score that has no shade. All maps share it, so that methods can be compared by eye.
    scores = (one for run in result.runs for stage in (*run.accuracy, *run.macro_f1) for one in stage)
    floor = min(0.9, math.floor(10 * min(one for one in scores if one is not None)) / 10)
    content: list[Content] = [Custom("score_legend", {"floor": floor})]
    for place, standing in enumerate(findings.ranked(result), 1):
        first, *others = (run for run in result.runs if run.method == standing.method)
        trained = "a language model" if findings.family(first.method) == "lamol" else _TRAINED[first.encoder]
        trained += ", on all tasks at once" * findings.is_upper_bound(standing)
        method: Content = [
            Heading(standing.method),
            Paragraph(f"{_about(first)}. It trains {trained}.", style="notes"),
            _maps(first, floor),
            [Details(_about(run), _maps(run, floor)) for run in others],
        ]
        content.append(Box("method", method, f"method-{place}"))
    intro = (
        "Stage 1 learns task 1, and so on. A row follows one task from its own stage, which is outlined, to "
        "the end. A row that fades is being forgotten."
    )
    return Section("Task by stage", content, intro, "stages")


def _about(run: Sequence) -> str:
    free = "" if run.free is None else f"; {run.free:.1%} of hidden units left free"
    return f"Order {run.order + 1}, seed {run.seed}, learning rate {run.lr:g}{free}"


def _maps(run: Sequence, floor: float) -> Box:
    scores = [_scores(title, run.tasks, getattr(run, metric), floor) for metric, title in _METRICS.items()]
    return Box("maps", [scores, _draws_on(run.tasks, run.draws_on, run.reliance)])


def _scores(title: str, names: list[str], scores: Matrix, floor: float) -> HeatMap:
    def patch(stage: int, task: int) -> Patch | None:
        score = scores[stage][task]
        if score is None:
            return None
        return Patch(points(score), (score - floor) / (1 - floor), stage == task and len(stages) > 1)

    # Joint training is scored after the last stage only.
    stages = [stage for stage, row in enumerate(scores) if any(one is not None for one in row)]
    rows = [(task + 1, name, [patch(stage, task) for stage in stages]) for task, name in enumerate(names)]
    return HeatMap(title, "", "after stage", [stage + 1 for stage in stages], rows)


def _draws_on(names: list[str], shares: Matrix, reliance: str, titled: bool = True) -> HeatMap | None:
    if not reliance or all(one is None for row in shares for one in row):
        return None
    rows = [
        (task + 1, name, [None if one is None else Patch(f"{one:.2f}", one) for one in row[:-1]])
        for task, (name, row) in enumerate(zip(names, shares, strict=True))
    ]
    return HeatMap("Draws on", reliance, "on earlier task", list(range(1, len(names))), rows, titled)


def _settings(values: dict[str, Any]) -> list[tuple[str, str]]:
    """A method's are written as in a --config file."""
    return [
        (_LABELS.get(name, name), value if isinstance(value, str) else json.dumps(value))
        for name, value in values.items()
        if value is not None
    ]
