"""A sweep's report, and its table for spreadsheets."""

from pathlib import Path
from urllib.parse import quote

from keeptune.jobs.sweep.frontier import Point, frontier_chart
from keeptune.jobs.sweep.records import ARMS, Arm, Change, SweepResult, gains
from keeptune.progress import duration
from keeptune.reporting.blocks import (
    Cell,
    Column,
    Content,
    Heading,
    Notice,
    Paragraph,
    Row,
    Section,
    Table,
    chart_section,
    in_terminal,
    marked,
    on_page,
    settings_section,
    table_key,
)
from keeptune.reporting.formats import METRICS, Tone, bracketed, count, percent, signed, wider_side
from keeptune.reporting.privacy import base_name, model_name
from keeptune.reporting.report import Report, to_csv
from keeptune.runs.records import Metric, perplexity_change

_COLUMNS = [
    *("arm", "method", "lr", "setting", "status"),
    *(f"{what}{part}" for what in ("learning", "forgetting") for part in ("", "_low", "_high", "_probe")),
    *("seconds", "frontier", "budget", "recommended", "error"),
    *("task_metric", "task_score", "spillover"),
]
_BUDGET_TONES: dict[str, Tone] = {"within": "good", "over": "bad", "inconclusive": "unsure"}


def render_sweep(sweep: SweepResult, *, text: bool = True) -> str:
    return build_report(sweep, text=text).html()


def build_report(sweep: SweepResult, *, text: bool = True) -> Report:
    """With `text=False` it holds none of the user's text or directories."""
    sweep = sweep if text else _without_text(sweep)
    advice, metric = sweep.recommendation, next((gain.metric for gain in gains(sweep.arms).values()), None)
    notes = Notice("", items=sweep.notes, label="Note")
    left_out = Paragraph("The owner’s text and paths were left out of this page, and with them the command.")
    return Report(
        _headline(sweep),
        lead=[_advice(sweep), on_page(notes, None if text else left_out)],
        body=[
            on_page(lambda: _frontier(sweep, metric)),
            _arms(sweep, metric),
            _missing(sweep),
            in_terminal(notes),
            settings_section("The same in every arm", _settings(sweep)),
        ],
        command="sweep",
        subject=[sweep.base, "on", sweep.data],
        warnings=sweep.warnings,
        warnings_about="about the data",
        headline_last=True,
        paths={"Model": Path(advice.model)} if advice and advice.model else {},
        postscript=f"The command that trains it:\n{advice.command}" if advice else "",
    )


def results_csv(sweep: SweepResult, *, text: bool = True) -> str:
    """A row for every arm, whatever became of it."""
    sweep = sweep if text else _without_text(sweep)

    def row(arm: Arm) -> list[object]:
        cells: list[object] = [arm.name, arm.method, arm.lr, arm.setting, arm.status]
        for estimate in arm.learning, arm.forgetting:
            cells += [estimate.value, *estimate.interval, estimate.probe] if estimate else [None] * 4
        cells += [round(arm.seconds, 1), arm.frontier, arm.budget, arm == sweep.recommended, arm.error]
        return [*cells, arm.task and arm.task.metric, arm.score, arm.spillover]

    return to_csv(_COLUMNS, map(row, sweep.arms))


def _headline(sweep: SweepResult) -> str:
    if not (sweep.recommendation and (arm := sweep.recommended)):
        if sweep.with_status("done"):
            return "No arm learned the new data. Try another --lr, or more --steps."
        return "No arm has finished."
    if sweep.recommendation.within_budget is False:
        return f"No arm met the budget. The nearest is {arm.label}."
    return f"Use {arm.label}."


def _advice(sweep: SweepResult) -> Content:
    if not (advice := sweep.recommendation):
        return None
    command = on_page(
        Heading("The command that trains it"),
        Paragraph(advice.command, style="command"),
        Paragraph(
            marked(
                "Paths may be cut to their last part here. <code>keeptune report</code> prints them whole "
                "where the sweep ran."
            )
        ),
    )
    return [
        Notice("Why", advice.reason, tone="bad" if advice.within_budget is False else "good"),
        Notice("But", items=advice.caveats, tone="unsure"),
        command if advice.command else None,
    ]


def _frontier(sweep: SweepResult, metric: Metric | None) -> Content:
    learned, advice = gains(sweep.arms), sweep.recommendation
    points = [
        Point(arm.name, arm.method, new.value, new.interval, old.value, old.interval, arm.seconds)
        for arm in sweep.arms
        if (new := learned.get(arm.name)) and (old := arm.forgetting)
    ]
    if not points:
        return None
    chosen = advice.arm if advice else None
    return chart_section(frontier_chart(points, budget=sweep.budget, chosen=chosen, metric=metric))


def _arms(sweep: SweepResult, metric: Metric | None) -> Content:
    learned = {name: gain.value for name, gain in gains(sweep.arms).items()}
    ranked = sorted(sweep.with_status("done"), key=lambda arm: -learned.get(arm.name, 0))
    if not (rows := [row for arm in ranked if (row := _row(arm, arm == sweep.recommended, metric))]):
        return None
    spilled = any(arm.spillover is not None for arm in sweep.arms)
    columns: list[str | Column] = [
        "Arm",
        Column("Task score", "Task") if metric else Column("Learning", "Learned"),
        Column("Spill-over", "Spill", when=spilled),
        Column("Forgetting", "Forgot"),
        Column("Perplexity", "PPL"),
        "Time",
        Column("Budget", when=sweep.budget is not None),
    ]
    if metric:
        score = f"% {METRICS[metric]}"
        learning = (
            f"The task score is {score} on the probe to learn, with the interval of its rise in points."
        )
        key = f"Task is the score after training, as {score}. Forgot is the rise of loss, in nats per token,"
    else:
        learning = "Learning is the fall of loss on the probe to learn."
        key = "Learned is the fall of loss and forgot the rise, in nats per token, each"
    spill = " is the share of unrelated prompts that get the job's kind of answer."
    intro = (
        f"An arm is one ordinary run, and links to its own report. {learning}"
        f"{f' Spill-over{spill}' * spilled} "
        "Forgetting is the rise of loss on whichever lost most of the keep files and the built-in set. "
        "Time is the whole arm’s, with sampling, saving and measuring."
    )
    key += (
        " with the wider side of its 95% interval; PPL is the rise of perplexity. * is on the frontier, "
        f"> is recommended.{f' Spill{spill}' * spilled}"
    )
    return Section("Arm by arm", [Table(columns, rows), table_key(key)], intro, "arms")


def _row(arm: Arm, chosen: bool, metric: Metric | None) -> Row | None:
    if not (arm.learning and arm.forgetting):
        return None
    learning = _change(arm.learning)
    if metric and arm.task:
        rise = bracketed(arm.task.interval, lambda end: signed(100 * end, 0))
        learning = Cell(f"{arm.score:.0%}", strong=True, note=rise + " thin" * arm.task.thin)
    tags = ["recommended"] * chosen + ["frontier"] * arm.frontier
    link = f"{ARMS}/{quote(arm.name, safe='')}/report.html"
    budget = arm.budget or ""
    cells: list[str | Cell] = [
        Cell(arm.method, note=arm.setting, tags=tags, link=link, short=arm.label),
        learning,
        Cell("-" if arm.spillover is None else f"{arm.spillover:.0%}", strong=True),
        _change(arm.forgetting),
        Cell(percent(perplexity_change(arm.forgetting.value)), note=f"on {arm.forgetting.probe}"),
        duration(arm.seconds),
        Cell(budget, _BUDGET_TONES.get(budget), short=budget.replace("inconclusive", "unsure")),
    ]
    return Row(cells, style="chosen" if chosen else "", marks=">" * chosen + "*" * arm.frontier)


def _change(estimate: Change) -> Cell:
    return Cell(
        signed(estimate.value),
        strong=True,
        note=bracketed(estimate.interval) + " thin" * estimate.thin,
        short=f"{estimate.value:.3f}",
        dim=f"+/-{wider_side(estimate.value, estimate.interval):.3f}",
    )


def _missing(sweep: SweepResult) -> Section:
    waiting: dict[str, list[str]] = {}
    for arm in sweep.with_status("not run"):
        waiting.setdefault(arm.method, []).append(arm.setting)
    named = [marked("<b><bdi>{}</bdi></b> {}", method, "; ".join(arms)) for method, arms in waiting.items()]
    counts = ", ".join(f"{len(arms)} of {method}" for method, arms in waiting.items())
    content = [
        Notice(
            "Failed", items=[f"{arm.label}: {arm.error}" for arm in sweep.with_status("failed")], tone="bad"
        ),
        on_page(Notice("Not run in the time", items=named)),
        in_terminal(Paragraph(counts and f"{counts}. The report and the table name each.", "Not run")),
    ]
    return Section("Arms with no result", content, id="missing")


def _settings(sweep: SweepResult) -> list[tuple[str, str]]:
    shared = sweep.shared
    return [
        ("Base model", sweep.base),
        ("Data", sweep.data),
        ("Weights trained", f"LoRA, rank {shared.lora}" if shared.lora else "all"),
        ("Steps", f"{shared.steps:,}, of {count(shared.batch_size, 'row')} each"),
        ("Length limit", count(shared.max_length, "token")),
        ("Learning rate", f"centred on {shared.lr:g}"),
        ("Time", f"{duration(sweep.seconds)} of the {duration(sweep.allowance)} allowed"),
    ]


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
