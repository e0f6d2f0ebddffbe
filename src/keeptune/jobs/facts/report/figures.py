"""The tables of `facts run` and `facts periods`, as the page and the terminal must agree on them."""

import math
from dataclasses import dataclass
from statistics import fmean

from keeptune.jobs.facts.records import (
    NOT_TO_FORGET,
    STALE,
    TO_LEARN,
    WITHHELD,
    Estimate,
    FactArm,
    FactsResult,
    Peak,
    PeriodScore,
    PeriodsResult,
)
from keeptune.reporting.formats import Tone, signed

UNTRAINED = "untrained"
FEWEST_FACTS = 10  # resampling a handful of facts can give a point, which would read as certainty


@dataclass(frozen=True)
class Cell:
    text: str = ""
    estimate: Estimate | None = None
    tone: Tone | None = None  # only a gain has one


@dataclass(frozen=True)
class Line:
    name: str
    cells: list[Cell]
    arm: FactArm | None = None  # a control has none


@dataclass(frozen=True)
class Scores:
    title: str
    headings: list[str]
    lines: list[Line]


def updates(result: FactsResult) -> bool:
    return STALE in result.sizes


def thin(result: FactsResult) -> bool:
    return min(result.sizes[TO_LEARN], result.sizes[WITHHELD]) < FEWEST_FACTS


def gain_tone(result: FactsResult, peak: Peak) -> Tone:
    low, high = peak.gain.interval
    return "flat" if thin(result) else "good" if low > 0 else "bad" if high < 0 else "flat"


def before(arm: FactArm, name: str) -> float:
    return fmean(arm.curve[0].accuracy[name])


def scores(result: FactsResult) -> list[Scores]:
    """The paper's table, and the same at the validated epochs where there are any."""
    title = "At the epoch of most new answers" if updates(result) else "At the epoch of Top Acc"
    tables = [_scores(result, title, "Top Acc", [(arm, arm.top) for arm in result.arms])]
    if validated := [(arm, arm.validated) for arm in result.arms if arm.validated]:
        tables.append(_scores(result, "At the validated epoch", "Acc", validated))
    return tables


def _scores(result: FactsResult, title: str, accuracy: str, peaks: list[tuple[FactArm, Peak]]) -> Scores:
    update = updates(result)
    headings = ["New", "Epoch", "Stale", "Neighbours"] if update else [accuracy, "Epoch", "NF Acc", "Total"]
    lines = [Line("guessing", [_share(result.guess), *[Cell()] * 5])]
    for arm, _ in peaks[:1]:
        learn, keep = before(arm, TO_LEARN), before(arm, NOT_TO_FORGET)
        rest = [before(arm, STALE), keep] if update else [keep, learn + keep]
        first, *others = (Cell(f"{value:.3f}") for value in (learn, *rest, before(arm, WITHHELD)))
        lines.append(Line(UNTRAINED, [first, Cell("0"), *others, Cell()]))
    for arm, peak in peaks:
        kept, total = _share(peak.not_to_forget), Cell(f"{peak.total_knowledge:.3f}")
        cells = [
            _share(peak.accuracy),
            Cell(str(peak.epoch)),
            *([_share(peak.stale), kept] if update else [kept, total]),
            _share(peak.withheld),
            Cell(signed(peak.gain.value), peak.gain, gain_tone(result, peak)),
        ]
        lines.append(Line(arm.method, cells, arm))
    return Scores(title, [*headings, "Withheld", "Gain"], lines)


def _share(estimate: Estimate | None) -> Cell:
    return Cell(f"{estimate.value:.3f}", estimate) if estimate else Cell()


def interval(estimate: Estimate, *, change: bool = False) -> str:
    if not all(map(math.isfinite, estimate.interval)):
        return ""
    return "[{}, {}]".format(*map(signed if change else number, estimate.interval))


def margin(estimate: Estimate) -> str:
    """The wider side of the interval."""
    wider = max(abs(end - estimate.value) for end in estimate.interval)
    return f"+/-{wider:.2f}" if wider < 100 else ""


def number(value: float) -> str:
    if not math.isfinite(value):
        return "n/a"
    return f"{value:.3f}" if value < 1000 else f"{value:.1e}"


def perplexity(value: float) -> str:
    if not math.isfinite(value):
        return "n/a"
    return f"{value:.1f}" if value < 1000 else f"{value:,.0f}" if value < 999_999 else f"{value:.0e}"


def by_period(result: PeriodsResult) -> dict[str, list[tuple[str, PeriodScore]]]:
    """In each period the untrained model comes first."""
    periods = {score.period: [(UNTRAINED, score)] for score in result.untrained}
    for arm in result.arms:
        for score in arm.periods:
            periods[score.period].append((arm.method, score))
    return periods
