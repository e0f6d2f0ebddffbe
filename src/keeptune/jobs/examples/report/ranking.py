"""What a ranking shows, in the words that the page and the terminal share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from keeptune.jobs.examples.records import Exhibit, Kind, RankResult
from keeptune.reporting.formats import count

LOWER_BOUNDS = (
    "Counts are lower bounds: a row is seen only in its own batch, so forgetting that is undone "
    "before its next batch is missed."
)
_WHITE_SPACE = {" ": "␣", "\n": "↵", "\t": "⇥"}


@dataclass(frozen=True)
class Gallery:
    name: str  # unique in the page
    title: str
    about: str
    if_empty: str
    exhibits: list[Exhibit]


def headline(result: RankResult) -> str:
    share = result.unforgettable[-1]
    return (
        f"{share:.1%} of {count(result.rows, 'row')} are unforgettable, "
        f"over {count(len(result.runs), 'seed')} of {count(result.epochs, 'epoch')}."
    )


def split(result: RankResult) -> str:
    steady, never = sum(result.histogram[:1]), result.never_learned
    somewhere = " in at least one seed" * (len(result.runs) > 1 and never > 0 and result.kind != "language")
    return (
        f"{steady:,} learned and never forgotten, {sum(result.histogram[1:]):,} forgotten at least once, "
        f"and {never:,} never learned{somewhere}."
    )


def shrinking(result: RankResult) -> str:
    if len(result.runs) == 1:
        return "The unforgettable share shrinks as seeds are added, so one seed overstates it."
    shares = ", ".join(f"{share:.1%}" for share in result.unforgettable)
    return f"The unforgettable share shrinks as seeds are added. From 1 seed to {len(result.runs)}: {shares}."


def measure(kind: Kind) -> str:
    return "Test loss" if kind == "language" else "Test accuracy"


def score(value: float, kind: Kind) -> str:
    """Two decimals of accuracy, since pruning is judged by tenths of a point."""
    if not math.isfinite(value):
        return "n/a"
    return f"{value:.3f}" if kind == "language" else f"{value:.2%}"


def span(values: Sequence[float], kind: Kind) -> str:
    return f"{score(min(values), kind)} to {score(max(values), kind)}"


def tested(result: RankResult) -> str:
    tests = [run.test for run in result.runs if run.test is not None]
    if not tests:
        return ""
    unit = " nats a token" * (result.kind == "language")
    spread = f", the mean of {len(tests)} seeds ({span(tests, result.kind)})" * (len(tests) > 1)
    return f"{measure(result.kind)} is {score(fmean(tests), result.kind)}{unit}{spread}."


def agreement(result: RankResult) -> str:
    if len(result.runs) < 2:
        return "Agreement between seeds needs two or more. Add --seeds 2 to see how much is chance."
    pairs = [one for seed, row in enumerate(result.agreement) for one in row[:seed]]
    known = [one for one in pairs if one is not None]
    if not known:
        return "Agreement between seeds is undefined: no two of them have counts that vary by row."
    ends = f" on average ({min(known):.2f} to {max(known):.2f})" * (len(known) > 1)
    lacking = " A seed that gave every row the same count is left out." * (len(known) < len(pairs))
    return f"The counts of two seeds correlate at r = {fmean(known):.2f}{ends}.{lacking}"


def suspects(result: RankResult) -> Gallery:
    exhibits = result.galleries.get("likely mislabelled", [])
    if result.kind == "language":
        about = "Their true tokens fell furthest behind the model’s own choice, on average over training."
        return Gallery("hardest", "The hardest rows", about, "No row stands out as hard.", exhibits)
    about = (
        "A list to check by eye, not a verdict: rare and ambiguous rows land here too. Another class "
        "outscored their label on average over training; the widest gap is first."
    )
    if_empty = "Every label led on average over training. That does not prove them all right."
    return Gallery("mislabelled", "Likely mislabelled", about, if_empty, exhibits)


def galleries(result: RankResult) -> list[Gallery]:
    steady = "A random sample. Such rows are the first that pruning removes."
    forgotten = "The most forgetting events first."
    if result.kind == "language":
        forgotten += " Long rows have more tokens to forget."
    found = result.galleries
    return [
        Gallery("steady", "Unforgettable", steady, "There are none.", found.get("unforgettable", [])),
        Gallery("forgotten", "Most forgotten", forgotten, "There are none.", found.get("most forgotten", [])),
        suspects(result),
    ]


def place(exhibit: Exhibit) -> str:
    """A row of an array has no place but its number."""
    return "" if exhibit.place == f"row {exhibit.row}" else exhibit.place


def events(exhibit: Exhibit) -> str:
    """A row that one seed never learned can have been forgotten in another."""
    counted = count(exhibit.forgetting_events, "event")
    if not exhibit.never_learned:
        return counted
    return f"{counted}, never learned in a seed" if exhibit.forgetting_events else "never learned"


def visible(token: str) -> str:
    return "".join(_WHITE_SPACE.get(one, one if one.isprintable() else ascii(one)[1:-1]) for one in token)
