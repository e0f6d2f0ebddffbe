"""A study's report, the outline of a dry run, and the table for spreadsheets."""

from collections.abc import Iterator

from markupsafe import Markup

from keeptune.jobs.study import findings
from keeptune.jobs.study.analysis import (
    FEWEST_ARMS,
    LAST,
    ArmSummary,
    Facet,
    Match,
    Mean,
    arms,
    facets,
    matches,
    names,
    predictors,
    spelled,
    tokens_seen,
    varying,
)
from keeptune.jobs.study.charts import abbreviated, charts_of
from keeptune.jobs.study.findings import label, number
from keeptune.jobs.study.records import ArmRun, StudyOutline, StudyResult
from keeptune.progress import duration
from keeptune.reporting.blocks import (
    Box,
    Cell,
    Column,
    Content,
    Details,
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
from keeptune.reporting.formats import bracketed, count, signed, those_that_apply
from keeptune.reporting.report import Report, to_csv

_COLUMNS = [
    *("arm", "mix", "method", "seed", "stage", "stage_name", "probe"),
    *("loss", "validation_loss", "accuracy", "tokens", "role", "steps", "stage_tokens", "seen_tokens"),
]
_QUESTIONS = {
    "distributed": "More distributed? The taught stage’s changes",
    "stable": "More stable? What the last stage does to the model",
    None: "How much each had learned",
}


def render_study(result: StudyResult) -> str:
    return build_report(result).html()


def build_report(result: StudyResult | StudyOutline, *, text: bool = True) -> Report:
    """It quotes no row. With `text=False`, paths and warnings go too, since they can hold a private name."""
    if isinstance(result, StudyOutline):
        return _outline(result)
    if not text:
        private = {"model": "The model", "data": dict.fromkeys(result.data, "left out"), "warnings": []}
        result = result.model_copy(update=private)
    parts = facets(result)
    return Report(
        findings.headline(parts),
        lead=[
            Paragraph(findings.support(parts[0]), "Why") if len(parts) == 1 else None,
            Notice("", items=findings.notes(result, parts), label="Note"),
        ],
        body=[[_facet(facet, parts) for facet in parts], settings_section("The study", _settings(result))],
        command="study",
        subject=[result.title],
        title=result.title,
        warnings=result.warnings,
        template="jobs/study/report.jinja",
        headline_last=True,
    )


def results_csv(result: StudyResult) -> str:
    """A row for each run, stage and probe.

    `tokens` were scored, `stage_tokens` were trained on in the stage, and `seen_tokens` are those of the
    probe's own data set trained on so far. A variable named like one of these columns gets `values.` before.
    """
    variables = list(dict.fromkeys(name for run in result.runs for name in run.values if name != "mix"))
    headings = list(_COLUMNS)
    for variable in variables:
        heading = variable
        while heading in headings or (heading != variable and heading in variables):
            heading = f"values.{heading}"
        headings.append(heading)

    rows = (
        [arm.name, run.values.get("mix"), run.method, run.seed, *scores, *map(run.values.get, variables)]
        for arm in arms(result)
        for run in arm.runs
        for scores in _scores(run, result)
    )
    return to_csv(headings, rows)


def _scores(run: ArmRun, result: StudyResult) -> Iterator[list[object]]:
    roles = {run.later: "later", run.retained: "retained"}
    for index, stage in enumerate(run.stages):
        for probe, standing in stage.probes.items():
            yield [
                *(stage.number, stage.name, probe),
                *(standing.loss, standing.validation_loss, standing.accuracy, standing.tokens),
                *(roles.get(probe), stage.steps, sum(stage.tokens.values())),
                tokens_seen(run, probe, index, result.data),
            ]


def _outline(outline: StudyOutline) -> Report:
    stages = max((len(arm.tokens) for arm in outline.arms), default=0)
    rows = []
    for name, arm in zip(names([arm.values for arm in outline.arms]), outline.arms, strict=True):
        cells = [f"{tokens:,}" if tokens else "skipped" for tokens in arm.tokens]
        rows.append([name, *cells, *[""] * (stages - len(cells)), f"{sum(arm.tokens):,}"])
    size = f"{count(len(outline.arms), 'arm')} x {count(len(outline.seeds), 'seed')}"
    left = f"{outline.stages_left:,} of {outline.stages:,}"
    time = f"About {duration(outline.seconds_left)}, for {outline.tokens_left:,} tokens."
    body = [
        Table(["Arm", *(f"Stage {stage + 1}" for stage in range(stages)), "Total"], rows),
        table_key("Tokens for one seed; at most, where a stage may stop early."),
        Paragraph(f"{size}, on a model of {abbreviated(outline.parameters)} parameters.", "Runs"),
        Paragraph(f"{left} to train; a shared stage counts once.", "Stages"),
        Paragraph(time, "Time") if outline.stages_left else None,
    ]
    return Report(outline.title, body=body)


def _facet(facet: Facet, parts: list[Facet]) -> Content:
    heading: Content = [
        Heading(findings.title(facet, parts)),
        Paragraph(findings.verdict(facet), "Result", "headline"),
        Paragraph(findings.support(facet), "Why"),
    ]
    return [
        Box("facet", heading) if len(parts) > 1 else None,
        on_page(lambda: list(map(chart_section, charts_of(facet, parts)))),
        _arms(facet),
        _prediction(facet) if len(facet.stages) > 1 and len(facet.arms) > 1 else None,
        Section("ReLoRA against LoRA", list(map(_match, matches(facet)))),
    ]


def _arms(facet: Facet) -> Section:
    best, front, first = findings.best(facet), findings.on_frontier(facet), facet.arms[0]
    # By heading, each loss's probe and stage. One that would repeat another is left out.
    losses = {"Learned": (facet.retained, first.taught)}
    if len(facet.stages) > 1:
        losses["Retained"] = facet.retained, LAST
    if facet.later != facet.retained:
        losses["Later"] = facet.later, LAST
    meanings = {name: f"{probe} after {facet.stages[stage]}" for name, (probe, stage) in losses.items()}
    columns: list[str | Column] = [
        "Arm",
        *(Column(name, note=meaning) for name, meaning in meanings.items()),
        Column("Tokens seen", "Seen", f"of {facet.retained}", when=first.seen.known),
        Column("Seeds", only="page"),
    ]
    rows = [
        Row(
            [
                Cell(arm.name, tags=["best"] * (arm is best) + ["frontier"] * (arm in front)),
                *(_score(arm, *loss) for loss in losses.values()),
                abbreviated(arm.seen.value) if arm.seen.known else "",
                str(len(arm.runs)),
            ],
            style="chosen" if arm is best else "",
            number=place,
            marks=">" * (arm is best) + "*" * (arm in front),
        )
        for place, arm in enumerate(facet.arms, 1)
    ]
    every: list[list[str | Cell]] = [
        ["" if place else arm.name, probe, *(_score(arm, probe, at) for at in range(len(facet.stages)))]
        for arm in facet.arms
        for place, probe in enumerate(arm.runs[0].stages[-1].probes)
    ]
    seeded = any(len(arm.runs) > 1 for arm in facet.arms)
    optional = {
        "+/- is the 95% interval over seeds.": seeded,
        "A percentage is accuracy.": any(first.score(*loss, "accuracy").seeds for loss in losses.values()),
        f"Seen is the tokens of {facet.retained} trained on, once taught.": first.seen.known,
        "* is on the frontier.": front,
        "> is the best by validation loss.": best,
    }
    key = ", ".join(f"{name.lower()} is {meaning}" for name, meaning in meanings.items())
    content = [
        Box("arms", Table(columns, rows)),
        table_key(f"Test loss in nats per token: {key}.", *those_that_apply(optional)),
        Details(
            "Every probe after every stage",
            Table(["Arm", "Probe", *(f"After {stage}" for stage in facet.stages)], every),
        ),
    ]
    intro = "Test loss in nats per token; lower is better."
    return Section(
        "Arm by arm", content, intro + " Each is a mean over seeds, ± half its 95% interval." * seeded
    )


def _score(arm: ArmSummary, probe: str, stage: int) -> Cell:
    def margin(mean: Mean, sign: str, form: str) -> str:
        return f"{sign}{mean.interval[1] - mean.value:{form}}" if mean.interval else ""

    loss, accuracy = arm.score(probe, stage), arm.score(probe, stage, "accuracy")
    note, dim = "", margin(loss, "+/-", ".3f")
    if accuracy.seeds:
        note = f"accuracy {number(accuracy, '.1%')}{margin(accuracy, ' ± ', '.1%')}"
        dim += f"\n{number(accuracy, '.1%')}{margin(accuracy, '+/-', '.1%')}"
    return Cell(number(loss), aside=margin(loss, "± ", ".3f"), note=note, dim=dim)


def _prediction(facet: Facet) -> Section:
    found = predictors(facet)
    sentence, tried = findings.prediction(facet, found), [one for one in found if one.correlation]
    rows = []
    for one in found:
        reference, rho = one is found[0], one.correlation.rho if one.correlation else 0.0
        lacking = Cell(aside="too few arms" if one.arms < FEWEST_ARMS else "does not vary")
        figures = [signed(rho, 2), findings.p_value(one.correlation)] if one.correlation else [lacking, ""]
        name = Cell(label(one.name), tags=["reference"] * reference)
        learned = signed(one.reference.rho, 2) if one.reference and not reference else ""
        rows.append(
            Row([name, _bar(rho), *figures, str(one.arms), learned], style="chosen" if reference else "")
        )
    uneven = Column("Learned loss, same arms", when=len({one.arms for one in tried}) > 1)
    details: Content = [
        Paragraph(
            "Each figure describes what the taught stage did to the model. Its Spearman correlation with "
            "retained loss is over the arms’ means; a negative one means that a higher figure goes with "
            "better retention. A figure is of use only if it beats learned loss, which is known anyway."
        ),
        Table(["Figure", "from -1 to +1", "Correlation", "p-value", "Arms", uneven], rows),
        Paragraph(
            "Arms share stages and settings, so they are not independent and the p-values are too hopeful. "
            "Many figures are tried, so one may do well by chance. A correlation is a lead, not a cause.",
            style="notes",
        ),
    ]
    brief = Paragraph(sentence + " Arms are not independent: take it as a lead." * bool(tried), "Predicts")
    content = [
        on_page(Paragraph(sentence, style="finding"), details if tried else None),
        in_terminal(brief) if len(facet.arms) >= FEWEST_ARMS else None,
    ]
    return Section("What predicts retention", content)


def _bar(rho: float) -> Markup:
    return marked(
        '<div class="track" aria-hidden="true"><i class="rule" style="left: 0"></i>'
        '<i class="zero" style="left: 50%"></i><i class="rule" style="right: 0"></i>'
        '<i class="bar" style="{}: 50%; width: {}%"></i></div>',
        "left" if rho > 0 else "right",
        round(50 * abs(rho), 1),
    )


def _match(match: Match) -> Box:
    rows = []
    for place, one in enumerate(match.contrasts):
        if not place or one.quality != match.contrasts[place - 1].quality:
            rows.append(Row([_QUESTIONS[one.quality]], style="group"))
        # Figures have no common scale: two CKAs may differ in the fourth place, and two ranks by tens.
        form = ".4f" if abs(one.relora.value) < 1 else ".3f"
        gap = one.difference
        interval = bracketed(gap.interval, f"{{:+{form}}}".format) or "one seed" * gap.known
        sides = (f"more {one.quality}", f"less {one.quality}") if one.quality else ("ahead", "behind")
        verdict = Cell(sides[one.verdict < 0], strong=True) if one.verdict else Cell(aside="cannot tell")
        figures = number(one.relora, form), number(one.lora, form), number(gap, f"+{form}")
        rows.append(Row([label(one.name), *figures, Cell(aside=interval), verdict]))
    content = [
        Paragraph(findings.answer(match, "distributed"), "ReLoRA", "finding"),
        Paragraph(findings.answer(match, "stable"), "ReLoRA", "finding"),
        Paragraph(findings.entrants(match), "ReLoRA"),
        on_page(Table(["Figure", "ReLoRA", "LoRA", "Difference", "95% interval", "ReLoRA is"], rows)),
    ]
    return Box("match", content)


def _settings(result: StudyResult) -> list[tuple[str, str]]:
    rows = [("Model", result.model), ("Parameters", f"{result.parameters:,}")]
    rows += [(f"Data: {name}", source) for name, source in result.data.items()]
    if runs := result.runs:
        varied = varying([run.values for run in runs])
        rows += [(name, spelled(value)) for name, value in runs[0].values.items() if name not in varied]
        # A stage that several arms share was trained once.
        seconds = {stage.key: stage.seconds for run in runs for stage in run.stages if stage.steps}
        rows += [
            ("Seed numbers", ", ".join(map(str, sorted({run.seed for run in runs})))),
            ("Stages trained", f"{len(seconds):,}, in {duration(sum(seconds.values()))}"),
        ]
    return rows
