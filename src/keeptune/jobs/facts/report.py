"""The reports of the `facts` commands. Those of `meta-train` and `build` have no page."""

import json
import math
from dataclasses import dataclass, replace
from itertools import groupby

from rich.text import Text

from keeptune.jobs.facts import findings
from keeptune.jobs.facts.charts import curves
from keeptune.jobs.facts.findings import number
from keeptune.jobs.facts.records import (
    NOT_TO_FORGET,
    STALE,
    TO_LEARN,
    WITHHELD,
    BuiltSets,
    FactArm,
    FactsResult,
    Peak,
    PeriodArm,
    PeriodScore,
    PeriodsResult,
    Shading,
    TokenWeight,
)
from keeptune.models.scorer import ScorerResult
from keeptune.progress import duration
from keeptune.reporting.blocks import (
    Cell,
    Column,
    Content,
    Custom,
    Heading,
    Notice,
    Pairs,
    Paragraph,
    Row,
    Section,
    Table,
    chart_section,
    in_terminal,
    on_page,
    settings_section,
    table_key,
)
from keeptune.reporting.formats import count, signed, wider_side
from keeptune.reporting.privacy import shareable
from keeptune.reporting.report import Report
from keeptune.reporting.terminal import safe_text
from keeptune.runs.records import Estimate

_TEMPLATE = "jobs/facts/report.jinja"
_LABELS = {"epochs": "Epochs", "batch_size": "Batch size", "seed": "Seed", "four_bit": "4-bit base"}
_DOCUMENTS = 5
_HEAVIEST = 5
_NAME_WIDTH = 16  # what the widest table leaves of 80 columns
# Both colours are set, so that a shade reads on a dark terminal and on a light one.
_SHADES = "", "black on color(230)", "black on color(222)", "black on color(215)", "bold black on color(208)"
_CONTROLS = (
    "Guessing answers each relation's commonest answer. Withheld is like facts whose documents were never "
    "read. Gain is learned minus withheld, each as its rise from epoch 0. +/- is the wider side of a 95% "
    "interval."
)
_PAPER = "NF Acc is on the facts not to forget; Total Knowledge is the two accuracies added."
_UPDATE = "Accuracy on the new answers, on the stale ones they replace, and on neighbours that should stay."
_PERIODS = (
    "Un is unchanged facts and C changed ones, asked just after the period's text; Avg is their mean. Loss "
    "is in nats per answer token, +/- the wider side of its 95% interval. PPL is perplexity. Lower is "
    "better. Differences between methods are not tested."
)


def render_facts(result: FactsResult, *, text: bool = True) -> str:
    return build_report(result, text=text).html()


def render_periods(result: PeriodsResult, *, text: bool = True) -> str:
    return build_report(result, text=text).html()


def render_shading(shading: Shading) -> str:
    return build_report(shading).html()


def build_report(
    result: FactsResult | PeriodsResult | Shading | ScorerResult | BuiltSets, *, text: bool = True
) -> Report:
    """With `text=False`, the report of `run` or `periods` holds no directories and no warnings."""
    match result:
        case FactsResult():
            return _run(result if text else shareable(result, "sets"))
        case PeriodsResult():
            return _periods(result if text else shareable(result, "folder"))
        case Shading():
            return _shading(result)
        case ScorerResult():
            return _scorer(result)
        case BuiltSets():
            sizes = Table(["File", "Facts"], [[file, f"{size:,}"] for file, size in result.sizes.items()])
            headline = f"Chosen by testing {result.model} on {count(result.tested, 'fact')}."
            return Report(headline, body=sizes, headline_last=True)


def _run(result: FactsResult) -> Report:
    update, sizes = findings.updates(result), findings.sizes(result)
    top = _scores(
        result,
        f"At the epoch of {'most new answers' if update else 'Top Acc'}",
        "Top Acc",
        [(arm, arm.top) for arm in result.arms],
        f"{'Accuracy' if update else 'The paper’s table'} with two controls: guessing, and the withheld "
        "facts. Each method’s epoch is picked on these same facts. Under a figure is its 95% interval; a "
        "gain is grey unless its interval excludes zero.",
    )
    validated = _scores(
        result,
        "At the validated epoch",
        "Acc",
        [(arm, arm.validated) for arm in result.arms if arm.validated],
        "The same runs, at the epoch whose gain was best on the validation facts. Luck on the test facts had "
        "no part in that choice.",
    )
    return Report(
        findings.headline(result),
        lead=[Paragraph(findings.support(result), "Why"), Notice("But", items=findings.caveats(result))],
        body=[
            on_page(lambda: chart_section(curves(result))),
            top,
            validated,
            table_key(f"{sizes}.", _UPDATE if update else _PAPER, _CONTROLS),
            _learning_rates(result),
            settings_section("The same for every method", _settings(result, Sets=result.sets, Facts=sizes)),
        ],
        command="facts run",
        subject=[result.model, "on", result.sets],
        warnings=result.warnings,
        template=_TEMPLATE,
        glossary={"page": "run", "update": update},
        headline_last=True,
    )


def _scores(
    result: FactsResult, title: str, accuracy: str, peaks: list[tuple[FactArm, Peak]], intro: str
) -> Content:
    """The paper's table, with guessing and the untrained model as controls."""
    if not peaks:
        return None
    update = findings.updates(result)
    columns: list[str | Column] = [
        "Method",
        "New" if update else accuracy,
        "Epoch",
        Column("Stale", when=update),
        "Neighbours" if update else "NF Acc",
        Column("Total Knowledge", "Total", when=not update),
        Column("Withheld", apart=True),
        Column("Gain: learned minus withheld", "Gain"),
    ]
    start = {name: findings.before(peaks[0][0], name) for name in peaks[0][0].curve[0].accuracy}
    learn, keep = start[TO_LEARN], start[NOT_TO_FORGET]
    rest = map(number, [start.get(STALE, math.nan), keep, learn + keep, start[WITHHELD]])
    guessing = Cell("guessing", note="each relation’s commonest answer")
    rows = [
        Row([guessing, _estimate(result.guess), *[""] * 6], style="control"),
        Row(["untrained", number(learn), "0", *rest, ""], style="control"),
    ]
    for arm, peak in peaks:
        # Only one whole interval fits in the terminal, and it is the gain's that decides.
        ends, tone = findings.interval(peak.gain, change=True), findings.gain_tone(result, peak)
        cells: list[str | Cell] = [
            replace(_name(arm.method), note=_training(arm)),
            _estimate(peak.accuracy),
            str(peak.epoch),
            _estimate(peak.stale) if peak.stale else "",
            _estimate(peak.not_to_forget),
            number(peak.total_knowledge),
            _estimate(peak.withheld),
            Cell(signed(peak.gain.value), tone, note=ends, dim=f"\n{ends.replace(' ', '')}"),
        ]
        rows.append(Row(cells))
    return Section(title, [in_terminal(Heading(title)), Table(columns, rows)], intro)


def _learning_rates(result: FactsResult) -> Section:
    update = findings.updates(result)
    after = "Epoch", "Neighbours" if update else "NF Acc"
    top, best = (
        Column("Most new answers" if update else "Top Acc", apart=True),
        Column("Best gain", apart=True),
    )
    rows: list[list[str | Cell]] = [
        [
            "" if place else arm.method,
            Cell(f"{trial.lr:g}", tags=["chosen"] * (trial.lr == arm.lr)),
            *(number(trial.top.accuracy.value), str(trial.top.epoch), number(trial.top.not_to_forget.value)),
            *(signed(trial.best.gain.value), str(trial.best.epoch), number(trial.best.not_to_forget.value)),
        ]
        for arm in result.arms
        for place, trial in enumerate(arm.trials)
    ]
    chosen = [
        f"{arm.method}: {arm.lr:g}, chosen from {', '.join(f'{trial.lr:g}' for trial in arm.trials)}."
        for arm in result.arms
        if arm.trials
    ]
    table = Table(["Method", "Learning rate", top, *after, best, *after], rows)
    content = [on_page(table), in_terminal(Notice("Learning rates", items=chosen))]
    intro = "Each was trained and then scored on the validation facts, which are not those above."
    return Section("The learning rates tried", content, intro, "rates")


def _periods(result: PeriodsResult) -> Report:
    rows = []
    for untrained in result.untrained:
        period, size = untrained.period, result.sizes[untrained.period]
        facts = f"{count(size['unchanged'], 'unchanged fact')} and {count(size['changed'], 'changed fact')}"
        note = f"{count(size['documents'], 'document')}; {facts}"
        rows.append(Row([Cell(f"Period {period}", note=note)], style="group"))
        rows.append(replace(_period("untrained", untrained), style="control"))
        rows += [
            _period(arm.method, one) for arm in result.arms for one in arm.periods if one.period == period
        ]
    columns = [
        Column("Method", ""),
        *(
            Column(kind, short * (kind == "Un") + kind, group=group, apart=(kind, short) == ("Un", "PPL "))
            for group, short in {"Loss, nats per answer token": "Loss ", "Perplexity": "PPL "}.items()
            for kind in ("Un", "C", "Avg")
        ),
    ]
    intro = (
        "Each method learns the periods in turn, and is asked a period’s facts just after its text. Lower is "
        "better. Under a loss is its 95% interval."
    )
    averaged = f"That is Avg, averaged over {count(len(result.untrained), 'period')}."
    training = Pairs([(arm.method, _training(arm)) for arm in result.arms])
    return Report(
        findings.periods_headline(result),
        lead=on_page(Paragraph(f"{averaged} Differences between methods are not tested.")),
        body=[
            Section("Period by period", [Table(columns, rows), table_key(_PERIODS)], intro, "periods"),
            on_page(
                Section("The run", [Pairs(_settings(result, Periods=result.folder)), training], id="settings")
            ),
        ],
        command="facts periods",
        subject=[result.model, "on", result.folder],
        warnings=result.warnings,
        template=_TEMPLATE,
        glossary={"page": "periods"},
        headline_last=True,
    )


def _period(method: str, score: PeriodScore) -> Row:
    losses = (_estimate(loss, gap="") for loss in (score.unchanged, score.changed))
    average = Cell(number(score.average), strong=True)
    return Row([_name(method), *losses, average, *map(_perplexity, score.perplexities)])


def _estimate(estimate: Estimate, gap: str = "\n") -> Cell:
    wider = wider_side(estimate.value, estimate.bounds)
    margin = f"{gap}+/-{wider:.2f}" if wider < 100 else ""
    return Cell(number(estimate.value), note=findings.interval(estimate), dim=margin)


def _perplexity(value: float) -> str:
    if not math.isfinite(value):
        return "n/a"
    return f"{value:.1f}" if value < 1000 else f"{value:,.0f}" if value < 999_999 else f"{value:.0e}"


def _name(stack: str) -> Cell:
    """In the terminal a long stack breaks after each +, so that its first line cannot pass for one method."""
    return Cell(stack, short=stack if len(stack) <= _NAME_WIDTH else stack.replace("+", "+\n"))


def _training(arm: FactArm | PeriodArm) -> str:
    weights = f"LoRA rank {arm.lora}" if arm.lora else "no LoRA"
    return f"lr {arm.lr:g}, {weights}, {duration(arm.seconds)}"


def _settings(result: FactsResult | PeriodsResult, **about: str) -> list[tuple[str, str]]:
    shared = [
        (_LABELS.get(name, name), ("no", "yes")[value] if isinstance(value, bool) else str(value))
        for name, value in result.settings.items()
        if value is not None
    ]
    return [("Model", result.model), *about.items(), *shared]


def _scorer(result: ScorerResult) -> Report:
    step = result.best_step
    kept = f"The scorer as it was after step {step:,}" if step else "The untrained scorer"
    steps = f"{count(result.steps, 'step')} on {count(result.facts, 'fact')}, in {duration(result.seconds)}"
    losses = [
        ["Before the learner reads their documents", number(result.untouched)],
        ["After a step on them, every token counting alike", number(result.even)],
        ["After a step on them, with the scorer's weights", number(result.weighted)],
    ]
    heading = f"Loss on the answers of {count(result.validation_facts, 'validation fact')}"
    body: list[Content] = [
        Paragraph(f"{steps}, with {result.learner} as the learner.", "Trained"),
        Paragraph(f"{kept}, which did best on the validation facts.", "Kept"),
        Table([heading, "Nats per token"], losses),
    ]
    if result.weighted < min(result.even, result.untouched):
        verdict = "On the validation facts, the scorer's weights teach the answers better than even ones."
    elif result.weighted < result.even:
        verdict = "The scorer's weights do less harm than even ones, but neither teaches the answers."
    else:
        verdict = "The scorer's weights teach the answers no better than even ones."
    return Report(verdict, body=body, headline_last=True)


@dataclass(frozen=True)
class Piece:
    text: str
    weight: float | None  # None where no token lies
    share: float  # of the document's largest weight
    in_answer: bool


@dataclass(frozen=True)
class Document:
    """Cut into pieces of one weight each. Tokens may overlap or leave gaps; the pieces never do."""

    line: int
    text: str
    tokens: list[TokenWeight]  # the heaviest first
    span: tuple[int, int] | None

    @property
    def answer(self) -> str:
        return self.text[slice(*self.span)] if self.span else ""

    @property
    def spread(self) -> str:
        """Shades are relative, so they cannot show this."""
        if not self.tokens:
            return "no weights"
        return f"weights from {self.tokens[-1].weight:.3g} to {self.tokens[0].weight:.3g}"

    def heaviest(self, most: int) -> list[tuple[str, float]]:
        weights: dict[tuple[int, int], float] = {}
        for token in self.tokens:
            weights.setdefault((token.start, token.end), token.weight)
        return [(self.text[start:end], weight) for (start, end), weight in weights.items()][:most]

    def pieces(self) -> list[Piece]:
        """A character that several tokens share goes to the heaviest of them."""
        owners: dict[int, TokenWeight] = {}
        for token in self.tokens:
            for place in range(token.start, min(token.end, len(self.text))):
                owners.setdefault(place, token)
        largest, answer = self.tokens[0].weight if self.tokens else 0.0, range(*self.span or (0, 0))
        # A tokenizer may split CR from LF, and a CR alone would be shown as a control code.
        places = (place for place in range(len(self.text)) if not self.text.startswith("\r\n", place))
        return [
            Piece(
                "".join(self.text[place] for place in run),
                owner.weight if owner else None,
                owner.weight / largest if owner and largest else 0.0,
                in_answer,
            )
            for (owner, in_answer), run in groupby(places, lambda place: (owners.get(place), place in answer))
        ]


def documents(shading: Shading) -> list[Document]:
    rows = zip(shading.lines, shading.texts, shading.documents, shading.answers, strict=True)
    return [Document(line, text, _by_weight(tokens), span) for line, text, tokens, span in rows]


def _by_weight(tokens: list[TokenWeight]) -> list[TokenWeight]:
    """Special tokens have no characters to shade, and must not set the scale."""
    shown = (token for token in tokens if token.end > token.start and math.isfinite(token.weight))
    return sorted(shown, key=lambda token: -token.weight)


def _shading(shading: Shading) -> Report:
    every = documents(shading)
    first = every[:_DOCUMENTS]
    key = table_key(
        "\nThe stronger the shade, the nearer a token is to its document's largest weight.",
        "An answer is underlined." * any(document.span for document in first),
        f"These are the first {len(first)} of {len(every):,} documents; --out FILE.html shows them all."
        * (len(first) < len(every)),
    )
    return Report(
        f"What the scorer finds worth learning in {count(len(every), 'document')}",
        lead=on_page(Paragraph(findings.ranking(shading))),
        body=[
            Custom("shading", {"documents": every}),
            in_terminal(
                list(map(_shaded, first)), key, Paragraph(findings.ranking(shading), style="headline")
            ),
        ],
        command="facts show",
        subject=[shading.scorer],
        warnings=shading.warnings,
        template=_TEMPLATE,
        glossary={"page": "show", "auroc": shading.auroc is not None},
    )


def _shaded(document: Document) -> Content:
    body = Text(overflow="fold")
    for piece in document.pieces():
        shade = _SHADES[min(math.floor(piece.share * len(_SHADES)), len(_SHADES) - 1)]
        body.append_text(safe_text(piece.text, f"{shade}{' underline' * piece.in_answer}"))
    heaviest = ", ".join(
        f"{json.dumps(token.strip() or token, ensure_ascii=False)} {weight:.3g}"
        for token, weight in document.heaviest(_HEAVIEST)
    )
    lines = [Paragraph(heaviest, "Heaviest", "quote"), Paragraph(document.answer, "Answer", "quote")]
    return [Heading(f"Line {document.line}, {document.spread}"), body, lines]
