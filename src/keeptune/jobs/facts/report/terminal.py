"""The `facts` commands in the terminal. Laid out for 80 columns, in plain ASCII."""

import json
import math

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from keeptune.jobs.facts.records import BuiltSets, FactArm, FactsResult, PeriodsResult, ScorerResult, Shading
from keeptune.jobs.facts.report import figures, findings
from keeptune.jobs.facts.report.shading import Document, documents
from keeptune.jobs.sweep.report import sentences
from keeptune.progress import duration
from keeptune.reporting.formats import count
from keeptune.reporting.terminal import bare_table, figure_table, safe_text, spaced

_DOCUMENTS = 5
_HEAVIEST = 5
_NAME_WIDTH = 16  # what the widest table leaves of 80 columns
# Ink is set with the paper, so that a shade reads on a dark terminal and on a light one.
_SHADES = "", "black on color(230)", "black on color(222)", "black on color(215)", "bold black on color(208)"
_TONES = {"good": "green", "bad": "red"}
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


def facts_summary(result: FactsResult | PeriodsResult | Shading | ScorerResult | BuiltSets) -> RenderableType:
    """The warnings are left out: they were printed as they arose."""
    match result:
        case FactsResult():
            return _run(result)
        case PeriodsResult():
            return _periods(result)
        case Shading():
            return _shading(result)
        case ScorerResult():
            return _scorer(result)
        case BuiltSets():
            return _sets(result)


def _run(result: FactsResult) -> RenderableType:
    tables = [Group(Text(scores.title, "bold"), _score_table(scores)) for scores in figures.scores(result)]
    key = f"{findings.sizes(result)}. {_UPDATE if figures.updates(result) else _PAPER} {_CONTROLS}"
    rates = [("Rates", _rates(arm)) for arm in result.arms if arm.trials]
    reasons = [("Why", findings.support(result)), *(("But", caveat) for caveat in findings.caveats(result))]
    headline = safe_text(findings.headline(result), "bold")
    return spaced(
        [*tables, Text(key, "dim"), *([sentences(rates)] if rates else []), headline, sentences(reasons)]
    )


def _score_table(scores: figures.Scores) -> Table:
    table = figure_table("Method", scores.headings)
    for line in scores.lines:
        table.add_row(_name(line.name), *map(_cell, line.cells))
    return table


def _cell(cell: figures.Cell) -> Text:
    text = Text.assemble((cell.text, _TONES.get(cell.tone or "", "")))
    if estimate := cell.estimate:
        # Only one whole interval fits, and it is the gain's that decides.
        spread = figures.interval(estimate, change=True) if cell.tone else figures.margin(estimate)
        text.append("\n" + spread.replace(" ", ""), "dim")
    return text


def _rates(arm: FactArm) -> str:
    return f"{arm.method}: {arm.lr:g}, chosen from {', '.join(f'{trial.lr:g}' for trial in arm.trials)}."


def _periods(result: PeriodsResult) -> RenderableType:
    table = figure_table("", ["Loss Un", "C", "Avg", "PPL Un", "C", "Avg"])
    for period, scores in figures.by_period(result).items():
        table.add_row(safe_text(f"Period {period}", "bold"))
        for method, score in scores:
            losses = [
                Text.assemble(figures.number(loss.value), (figures.margin(loss), "dim"))
                for loss in (score.unchanged, score.changed)
            ]
            perplexities = map(figures.perplexity, score.perplexities)
            table.add_row(_name(method), *losses, figures.number(score.average), *perplexities)
    return spaced([Group(table, Text(_PERIODS, "dim")), safe_text(findings.periods_headline(result), "bold")])


def _shading(shading: Shading) -> RenderableType:
    every = documents(shading)
    blocks: list[RenderableType] = [*map(_document, every[:_DOCUMENTS])]
    key = "The stronger the shade, the nearer a token is to its document's largest weight."
    key += " An answer is underlined." * any(document.span for document in every[:_DOCUMENTS])
    if len(every) > _DOCUMENTS:
        key += (
            f" These are the first {_DOCUMENTS} of {len(every):,} documents; --out FILE.html shows them all."
        )
    blocks.append(Text(key, "dim"))
    if ranking := findings.ranking(shading):
        blocks.append(Text(ranking, "bold"))
    return spaced(blocks)


def _document(document: Document) -> Group:
    body = Text(overflow="fold")
    for piece in document.pieces():
        shade = _SHADES[min(math.floor(piece.share * len(_SHADES)), len(_SHADES) - 1)]
        body.append_text(safe_text(piece.text, f"{shade}{' underline' * piece.in_answer}".strip()))
    heaviest = ", ".join(f"{_quoted(text)} {weight:.3g}" for text, weight in document.heaviest(_HEAVIEST))
    lines = [("Heaviest", heaviest), ("Answer", document.answer)]
    return Group(Text(f"Line {document.line}, {document.spread}", "dim"), body, sentences(lines))


def _quoted(token: str) -> str:
    return json.dumps(token.strip() or token, ensure_ascii=False)


def _scorer(result: ScorerResult) -> RenderableType:
    kept = (
        f"The scorer as it was after step {result.best_step:,}"
        if result.best_step
        else "The untrained scorer"
    )
    losses = bare_table()
    losses.add_column(f"Loss on the answers of {count(result.validation_facts, 'validation fact')}")
    losses.add_column("Nats a token", justify="right")
    losses.add_row("Before the learner reads their documents", figures.number(result.untouched))
    losses.add_row("After a step on them, every token counting alike", figures.number(result.even))
    losses.add_row("After a step on them, with the scorer's weights", figures.number(result.weighted))
    steps = f"{count(result.steps, 'step')} on {count(result.facts, 'fact')}, in {duration(result.seconds)}"
    lines = [
        ("Trained", f"{steps}, with {result.learner} as the learner."),
        ("Kept", f"{kept}, which did best on the validation facts."),
    ]
    if result.weighted < min(result.even, result.untouched):
        verdict = "On the validation facts, the scorer's weights teach the answers better than even ones."
    elif result.weighted < result.even:
        verdict = "The scorer's weights do less harm than even ones, but neither teaches the answers."
    else:
        verdict = "The scorer's weights teach the answers no better than even ones."
    return spaced([sentences(lines), losses, Text(verdict, "bold")])


def _sets(result: BuiltSets) -> RenderableType:
    table = figure_table("File", ["Facts"])
    for file, size in result.sizes.items():
        table.add_row(safe_text(file), f"{size:,}")
    return spaced([table, safe_text(f"Chosen by testing {result.model} on {count(result.tested, 'fact')}.")])


def _name(stack: str) -> Text:
    """A long stack breaks after each +, so that its first line cannot pass for a method alone."""
    return safe_text(stack if len(stack) <= _NAME_WIDTH else stack.replace("+", "+\n"))
