"""A sweep as a page, as a table for spreadsheets, and in the terminal."""

import csv
import io
from urllib.parse import quote

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from keeptune.jobs.sweep.frontier import Point, frontier_chart
from keeptune.jobs.sweep.records import ARMS, Arm, Estimate, SweepResult, gains
from keeptune.progress import duration
from keeptune.reporting import formats
from keeptune.reporting.page import templates
from keeptune.reporting.sharing import base_name, model_name
from keeptune.reporting.terminal import bare_table, labelled, safe_text, spaced
from keeptune.runs.records import Metric, perplexity_change

_COLUMNS = [
    *("arm", "method", "lr", "setting", "status"),
    *(f"{what}{part}" for what in ("learning", "forgetting") for part in ("", "_low", "_high", "_probe")),
    *("seconds", "frontier", "budget", "recommended", "error"),
    *("task_metric", "task_score", "spillover"),
]
_FORMULA_STARTS = "=", "+", "-", "@"
_KEY = (
    "Learned is the fall of loss and forgot the rise, in nats per token, each with the wider side of its 95% "
    "interval; PPL is the rise of perplexity. * is on the frontier, > is recommended."
)
_TASK_KEY = (
    "Task is the score after training, as % {metric}. Forgot is the rise of loss, in nats per token, with "
    "the wider side of its 95% interval; PPL is the rise of perplexity. "
    "* is on the frontier, > is recommended."
)
_SPILL_KEY = " Spill is the share of unrelated prompts that get the job's kind of answer."


def render_sweep(sweep: SweepResult, *, text: bool = True) -> str:
    """report.html. With `text=False` it holds none of the user's text or directories."""
    sweep = sweep if text else _without_text(sweep)
    learned, metric = gains(sweep.arms), _metric(sweep)
    points = [
        Point(arm.name, arm.method, new.value, new.interval, old.value, old.interval, arm.seconds)
        for arm in sweep.arms
        if (new := learned.get(arm.name)) and (old := arm.forgetting)
    ]
    chosen = sweep.recommendation.arm if sweep.recommendation else None
    template = templates().get_template("sweep.html")
    return template.render(
        sweep=sweep,
        headline=_headline(sweep),
        text_left_out=not text,
        chart=frontier_chart(points, budget=sweep.budget, chosen=chosen, metric=metric) if points else None,
        metric=metric,
        spilled=_spilled(sweep),
        ranked=_ranked(sweep),
        waiting=_waiting(sweep),
        links={arm.name: f"{ARMS}/{quote(arm.name, safe='')}/report.html" for arm in sweep.arms},
        settings=_settings(sweep),
        duration=duration,
        perplexity_change=perplexity_change,
    )


def results_csv(sweep: SweepResult, *, text: bool = True) -> str:
    """A row for every arm, whatever became of it."""
    sweep = sweep if text else _without_text(sweep)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for arm in sweep.arms:
        cells: list[object] = [arm.name, arm.method, arm.lr, arm.setting, arm.status]
        for estimate in arm.learning, arm.forgetting:
            cells += [estimate.value, *estimate.interval, estimate.probe] if estimate else [None] * 4
        cells += [round(arm.seconds, 1), arm.frontier, arm.budget, arm == sweep.recommended, arm.error]
        cells += [arm.task and arm.task.metric, arm.score, arm.spillover]
        writer.writerow(inert(cell) if isinstance(cell, str) else cell for cell in cells)
    return buffer.getvalue()


def sweep_summary(sweep: SweepResult) -> RenderableType:
    """All but the command, which must be printed unwrapped to be copied."""
    blocks: list[RenderableType] = []
    if sweep.with_status("done"):
        key = _TASK_KEY.format(metric=formats.METRICS[metric]) if (metric := _metric(sweep)) else _KEY
        blocks.append(Group(_arm_table(sweep), Text(key + _SPILL_KEY * _spilled(sweep), "dim")))
    lines = [("Failed", f"{arm.label}: {arm.error}") for arm in sweep.with_status("failed")]
    if waiting := _waiting(sweep):
        counts = ", ".join(f"{len(arms)} of {method}" for method, arms in waiting.items())
        lines.append(("Not run", f"{counts}. The report and the table name each."))
    lines += [("Note", note) for note in sweep.notes]
    if lines:
        blocks.append(sentences(lines))
    blocks.append(safe_text(_headline(sweep), "bold"))
    if advice := sweep.recommendation:
        blocks.append(sentences([("Why", advice.reason), *(("But", caveat) for caveat in advice.caveats)]))
    return spaced(blocks)


def _headline(sweep: SweepResult) -> str:
    if not (sweep.recommendation and (arm := sweep.recommended)):
        if sweep.with_status("done"):
            return "No arm learned the new data. Try another --lr, or more --steps."
        return "No arm has finished."
    if sweep.recommendation.within_budget is False:
        return f"No arm met the budget. The nearest is {arm.label}."
    return f"Use {arm.label}."


def _ranked(sweep: SweepResult) -> list[Arm]:
    learned = {name: gain.value for name, gain in gains(sweep.arms).items()}
    return sorted(sweep.with_status("done"), key=lambda arm: -learned.get(arm.name, 0))


def _metric(sweep: SweepResult) -> Metric | None:
    return next((gain.metric for gain in gains(sweep.arms).values()), None)


def _spilled(sweep: SweepResult) -> bool:
    return any(arm.spillover is not None for arm in sweep.arms)


def _waiting(sweep: SweepResult) -> dict[str, list[str]]:
    settings: dict[str, list[str]] = {}
    for arm in sweep.with_status("not run"):
        settings.setdefault(arm.method, []).append(arm.setting)
    return settings


def _settings(sweep: SweepResult) -> list[tuple[str, str]]:
    shared = sweep.shared
    return [
        ("Base model", sweep.base),
        ("Data", sweep.data),
        ("Weights trained", f"LoRA, rank {shared.lora}" if shared.lora else "all"),
        ("Steps", f"{shared.steps:,}, of {formats.count(shared.batch_size, 'row')} each"),
        ("Length limit", formats.count(shared.max_length, "token")),
        ("Centre rate", f"{shared.lr:g}"),
        ("Time", f"{duration(sweep.seconds)} of the {duration(sweep.allowance)} allowed"),
    ]


def _arm_table(sweep: SweepResult) -> Table:
    table = bare_table()
    table.add_column("", no_wrap=True)
    table.add_column("Arm", overflow="fold")
    judged, metric, spilled = sweep.budget is not None, _metric(sweep), _spilled(sweep)
    for heading in [
        "Task" if metric else "Learned",
        *["Spill"] * spilled,
        "Forgot",
        "PPL",
        "Time",
        *(["Budget"] if judged else []),
    ]:
        table.add_column(heading, justify="right", overflow="fold")
    for arm in _ranked(sweep):
        if not (arm.learning and arm.forgetting):
            continue
        chosen = arm == sweep.recommended
        table.add_row(
            Text(">" * chosen + "*" * arm.frontier, justify="right"),
            safe_text(arm.label),
            Text(f"{arm.score:.0%}") if metric else _with_margin(arm.learning),
            *[Text("-" if arm.spillover is None else f"{arm.spillover:.0%}")] * spilled,
            _with_margin(arm.forgetting),
            Text(formats.percent(perplexity_change(arm.forgetting.value))),
            Text(duration(arm.seconds)),
            *([Text("unsure" if arm.budget == "inconclusive" else arm.budget or "")] if judged else []),
            style="bold" if chosen else "",
        )
    return table


def _with_margin(estimate: Estimate) -> Text:
    margin = max(abs(end - estimate.value) for end in estimate.interval)
    return Text.assemble(f"{estimate.value:.3f}", (f"+/-{margin:.3f}", "dim"))


def sentences(lines: list[tuple[str, str]]) -> Table:
    """A label is set once over the sentences that share it."""
    before = ["", *(label for label, _ in lines)]
    return labelled(
        [
            (Text("" if label == last else label), safe_text(sentence))
            for last, (label, sentence) in zip(before, lines, strict=False)
        ]
    )


def inert(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    cell = formats.printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell


def _without_text(sweep: SweepResult) -> SweepResult:
    """Errors and warnings can quote rows, and the command holds paths."""
    hidden = {"error": "The reason is in result.json."}
    advice = sweep.recommendation
    return sweep.model_copy(
        update={
            "base": model_name(sweep.base),
            "data": base_name(sweep.data),
            "arms": [arm.model_copy(update=hidden) if arm.error else arm for arm in sweep.arms],
            "recommendation": advice and advice.model_copy(update={"command": "", "model": None}),
            "warnings": [],
        }
    )
