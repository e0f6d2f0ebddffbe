"""A study in the terminal, before it runs and after. Laid out for 80 columns, in plain ASCII."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from keeptune.jobs.study.arms import Arm, Facet, facets, names
from keeptune.jobs.study.records import StudyOutline, StudyResult
from keeptune.jobs.study.report import figures, findings
from keeptune.jobs.study.report.plots import on_frontier
from keeptune.jobs.study.resistance import FEWEST_ARMS, matches, predictors
from keeptune.jobs.sweep.report import sentences
from keeptune.progress import duration
from keeptune.reporting.formats import count
from keeptune.reporting.terminal import bare_table, safe_text, spaced


def study_summary(result: StudyResult) -> RenderableType:
    """The warnings are left out: they were printed as they arose."""
    parts = facets(result)
    blocks: list[RenderableType] = []
    for facet in parts:
        blocks.append(Group(_arm_table(facet), safe_text(_key(facet), "dim")))
        lines = [("Result", findings.verdict(facet))] if len(parts) > 1 else []
        if lines := lines + _findings(facet):
            blocks.append(sentences(lines))
    if notes := findings.notes(result, parts):
        blocks.append(sentences([("Note", note) for note in notes]))
    return spaced([*blocks, safe_text(findings.headline(parts), "bold")])


def outline_summary(outline: StudyOutline) -> RenderableType:
    stages = max((len(arm.tokens) for arm in outline.arms), default=0)
    table = bare_table()
    table.add_column("Arm", overflow="fold")
    for heading in [*(f"Stage {number}" for number in range(1, stages + 1)), "Total"]:
        table.add_column(heading, justify="right", overflow="fold")
    for name, arm in zip(names([arm.values for arm in outline.arms]), outline.arms, strict=True):
        cells = [f"{tokens:,}" if tokens else "skipped" for tokens in arm.tokens]
        table.add_row(safe_text(name), *cells, *[""] * (stages - len(cells)), f"{sum(arm.tokens):,}")
    key = Text("Tokens for one seed; at most, where a stage may stop early.", "dim")

    size = f"{count(len(outline.arms), 'arm')} x {count(len(outline.seeds), 'seed')}"
    lines = [
        ("Runs", f"{size}, on a model of {figures.tokens(outline.parameters)} parameters."),
        ("Stages", f"{outline.stages_left:,} of {outline.stages:,} to train; a shared stage counts once."),
    ]
    if outline.stages_left:
        lines.append(("Time", f"About {duration(outline.seconds_left)}, for {outline.tokens_left:,} tokens."))
    return spaced([safe_text(outline.title, "bold"), Group(table, key), sentences(lines)])


def _findings(facet: Facet) -> list[tuple[str, str]]:
    lines = [("Why", support)] if (support := findings.support(facet)) else []
    if len(facet.stages) > 1 and len(facet.arms) >= FEWEST_ARMS:
        found = predictors(facet)
        caution = " Arms are not independent: take it as a lead." * any(each.correlation for each in found)
        lines.append(("Predicts", findings.prediction(facet, found) + caution))
    for match in matches(facet):
        answers = findings.answer(match, "distributed"), findings.answer(match, "stable")
        lines += [("ReLoRA", sentence) for sentence in (findings.entrants(match), *answers)]
    return lines


def _arm_table(facet: Facet) -> Table:
    columns, best, front = figures.columns(facet), findings.best(facet), on_frontier(facet)
    seen = facet.arms[0].seen.known
    table = bare_table()
    table.add_column("", no_wrap=True)
    table.add_column("Arm", overflow="fold")
    for heading in [*(column.heading for column in columns), *["Seen"] * seen]:
        table.add_column(heading, justify="right", no_wrap=True)
    for arm in facet.arms:
        table.add_row(
            Text(">" * (arm is best) + "*" * (arm in front), justify="right"),
            safe_text(arm.name),
            *(_cell(arm, column) for column in columns),
            *([figures.tokens(arm.seen.value) if arm.seen.known else ""] if seen else []),
            style="bold" if arm is best else "",
        )
    return table


def _cell(arm: Arm, column: figures.Column) -> Text:
    cell = Text()
    for mean, form, before in (column.loss(arm), ".3f", ""), (column.accuracy(arm), ".1%", "\n"):
        if mean.seeds or not before:
            cell.append(before + figures.number(mean, form))
            cell.append(f"+/-{figures.margin(mean, form)}" if mean.interval else "", "dim")
    return cell


def _key(facet: Facet) -> str:
    columns = figures.columns(facet)
    meanings = ", ".join(
        f"{column.heading.lower()} is {column.probe} after {facet.stages[column.stage]}" for column in columns
    )
    optional = {
        "+/- is the 95% interval over seeds.": any(len(arm.runs) > 1 for arm in facet.arms),
        "A percentage is accuracy.": any(column.accuracy(facet.arms[0]).seeds for column in columns),
        f"Seen is the tokens of {facet.retained} trained on, once taught.": facet.arms[0].seen.known,
        "* is on the frontier.": on_frontier(facet),
        "> is the best by validation loss.": findings.best(facet),
    }
    return " ".join([f"Test loss in nats per token: {meanings}.", *filter(optional.get, optional)])
