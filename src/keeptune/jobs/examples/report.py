"""The reports of the `examples` commands. That of `prune` has no page."""

import math
from collections.abc import Sequence
from statistics import fmean

from keeptune.jobs.examples import charts
from keeptune.jobs.examples.records import (
    AlternateResult,
    Alternation,
    Exhibit,
    Kind,
    PruneResult,
    RankResult,
    Retraining,
)
from keeptune.progress import duration
from keeptune.reporting.blocks import (
    Box,
    Column,
    Content,
    Custom,
    Details,
    Figure,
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
from keeptune.reporting.formats import ROUNDING, count, points, signed
from keeptune.reporting.privacy import shareable
from keeptune.reporting.report import Report

_TEMPLATE = "jobs/examples/report.jinja"
_LOWER_BOUNDS = (
    "Counts are lower bounds: a row is seen only in its own batch, so forgetting that is undone "
    "before its next batch is missed."
)
_WHITE_SPACE = {" ": "␣", "\n": "↵", "\t": "⇥"}
_SETS = {"all": "All", "pruned": "Pruned", "random": "Random"}
_TEXTS_UNFOLDED = 6
_MOST_ROWS, _MOST_TOKENS = 5, 8  # in the terminal


def render_ranking(result: RankResult, text: bool = True) -> str:
    return build_report(result, text=text).html()


def render_alternation(result: AlternateResult, text: bool = True) -> str:
    return build_report(result, text=text).html()


def build_report(result: RankResult | PruneResult | AlternateResult, *, text: bool = True) -> Report:
    """With `text=False` it holds no rows' text or images, tokens, paths or warnings."""
    if isinstance(result, PruneResult):
        return _pruning(result)
    if isinstance(result, AlternateResult):
        return _alternation(result if text else shareable(result, "data"))
    if not text:
        blank = {"text": None, "png": None, "place": ""}
        galleries = {
            name: [one.model_copy(update=blank) for one in exhibits]
            for name, exhibits in result.galleries.items()
        }
        result = shareable(result, "data").model_copy(update={"galleries": galleries, "tokens": []})
    return _ranking(result, text)


def _ranking(result: RankResult, text: bool) -> Report:
    language = result.kind == "language"
    size = f"{count(len(result.runs), 'seed')} of {count(result.epochs, 'epoch')}"
    settings = [("Model", result.model), ("Data", result.data), ("Method", result.method)]
    settings.append(("Rows", f"{result.rows:,}, of {result.kind}"))
    if sizes := result.classes.values():
        least = f"{min(sizes):,} to " * (min(sizes) < max(sizes))
        settings.append(("Classes", f"{len(sizes):,}, of {least}{count(max(sizes), 'row')} each"))

    def figures() -> Content:
        drawn = filter(None, [charts.histogram(result), charts.data_map(result)])
        return Section("The rows", Box("pair charts", list(map(Figure, drawn))), id="rows")

    return Report(
        f"{result.unforgettable[-1]:.1%} of {count(result.rows, 'row')} are unforgettable, over {size}.",
        lead=[
            Paragraph(f"Rows: {_split(result)} {_tested(result)}".strip()),
            Paragraph("Events are counted per token and summed per row. " * language + _LOWER_BOUNDS, "Note"),
            None if text else on_page(Notice("", "The rows’ text and images are left out of this page.")),
        ],
        body=[
            on_page(figures),
            _seeds(result),
            _tokens(result),
            _galleries(result),
            settings_section("The run", [*settings, ("Training", size)]),
        ],
        command="examples rank",
        subject=[result.model, "on", result.data],
        warnings=result.warnings,
        template=_TEMPLATE,
        glossary={"page": "rank", "language": language},
    )


def _seeds(result: RankResult) -> Section:
    rows = [
        [
            str(run.seed),
            f"{share:.1%} over {count(seeds, 'seed')}",
            "n/a" if run.test is None else _score(run.test, result.kind),
            duration(run.seconds),
        ]
        for seeds, (run, share) in enumerate(zip(result.runs, result.unforgettable, strict=True), 1)
    ]
    tested = Column(_measure(result.kind), when=any(run.test is not None for run in result.runs))
    table = Table(["Seed", "Unforgettable so far", tested, "Time"], rows)
    sentences = Paragraph(f"{_shrinking(result)} {_agreement(result)}", "Seeds")
    return Section(
        "Seed by seed", [sentences, on_page(Box("beside", [table, _seed_pairs(result)]))], id="seeds"
    )


def _seed_pairs(result: RankResult) -> HeatMap | None:
    """The lower triangle, which holds each pair once. Two seeds have one figure, and need no map."""
    if len(result.runs) < 3:
        return None

    def patch(r: float | None) -> Patch:
        return Patch("n/a", 0) if r is None else Patch(signed(r, 2).removeprefix("+"), max(0, r))

    seeds = [run.seed for run in result.runs]
    rows: list[tuple[int, str, list[Patch | None]]] = [
        (seed, "", [patch(r) if other < place else None for other, r in enumerate(row[:-1])])
        for place, (seed, row) in enumerate(zip(seeds, result.agreement, strict=True))
    ]
    return HeatMap("Agreement", "Pearson’s r of each pair.", "seed", seeds[:-1], rows[1:], titled=False)


def _tokens(result: RankResult) -> Section:
    rows = [
        [
            marked('<span class="quote">{}</span>', _visible(one.token))
            if one.token
            else marked("<em>no text</em>"),
            f"{one.forgetting_events:,}",
            f"{one.occurrences:,}",
            f"{one.forgetting_events / one.occurrences:.2f}",
        ]
        for one in result.tokens
    ]
    most = ", ".join(f"{one.token!r} ({one.forgetting_events:,})" for one in result.tokens[:_MOST_TOKENS])
    content = [
        on_page(Table(["Token", "Events", "Occurrences", "Events each"], rows)),
        in_terminal(Paragraph(most and f"The most forgotten, with their events: {most}.", "Tokens")),
    ]
    intro = (
        "By their events in all rows, which favours common tokens; the last column allows for that. ␣ is a "
        "space, ↵ a line break and ⇥ a tab."
    )
    return Section("The most forgotten tokens", content, intro, "tokens")


def _galleries(result: RankResult) -> Content:
    def gallery(
        title: str, id: str, rows: list[Exhibit], about: str, if_empty: str = "There are none."
    ) -> Content:
        shown = _TEXTS_UNFOLDED if any(one.text for one in rows) else len(rows)
        first, rest = (
            Custom("gallery", {"rows": part, "place": _place, "events": _events}) if part else None
            for part in (rows[:shown], rows[shown:])
        )
        content = [Paragraph(about if rows else if_empty), first, Details(f"{len(rows) - shown} more", rest)]
        return on_page(Section(title, content, id=id))

    forgotten = "The most forgetting events first."
    if result.kind == "language":
        forgotten += " Long rows have more tokens to forget."
        title, id, caution, if_empty = "The hardest rows", "hardest", "", "No row stands out as hard."
        about = "Their true tokens fell furthest behind the model’s own choice, on average over training."
    else:
        title, id, caution = "Likely mislabelled", "mislabelled", ", to check by eye, not a verdict"
        about = (
            "A list to check by eye, not a verdict: rare and ambiguous rows land here too. Another class "
            "outscored their label on average over training; the widest gap is first."
        )
        if_empty = "Every label led on average over training. That does not prove them all right."
    steady = "A random sample. Such rows are the first that pruning removes."
    found = result.galleries
    suspects = found.get("likely mislabelled", [])
    return [
        gallery("Unforgettable", "steady", found.get("unforgettable", []), steady),
        gallery("Most forgotten", "forgotten", found.get("most forgotten", []), forgotten),
        gallery(title, id, suspects, about, if_empty),
        in_terminal(Heading(f"{title}{caution}:"), _rows(suspects[:_MOST_ROWS])) if suspects else None,
    ]


def _rows(exhibits: list[Exhibit]) -> Table:
    rows = [
        [str(one.row), _place(one), one.label or "", one.predicted or "", _events(one)] for one in exhibits
    ]
    headings = "Row", "Where", "Label", "Predicted", "Forgetting"
    return Table(
        [Column(name, left=True, when=any(row[at] for row in rows)) for at, name in enumerate(headings)], rows
    )


def _split(result: RankResult) -> str:
    steady, never = sum(result.histogram[:1]), result.never_learned
    somewhere = " in at least one seed" * (len(result.runs) > 1 and never > 0 and result.kind != "language")
    return (
        f"{steady:,} learned and never forgotten, {sum(result.histogram[1:]):,} forgotten at least once, "
        f"and {never:,} never learned{somewhere}."
    )


def _shrinking(result: RankResult) -> str:
    if len(result.runs) == 1:
        return "The unforgettable share shrinks as seeds are added, so one seed overstates it."
    shares = ", ".join(f"{share:.1%}" for share in result.unforgettable)
    return f"The unforgettable share shrinks as seeds are added. From 1 seed to {len(result.runs)}: {shares}."


def _measure(kind: Kind) -> str:
    return "Test loss" if kind == "language" else "Test accuracy"


def _score(value: float, kind: Kind) -> str:
    """Two decimals of accuracy, since pruning is judged by tenths of a point."""
    if not math.isfinite(value):
        return "n/a"
    return f"{value:.3f}" if kind == "language" else f"{value:.2%}"


def _span(values: Sequence[float], kind: Kind) -> str:
    return f"{_score(min(values), kind)} to {_score(max(values), kind)}"


def _tested(result: RankResult) -> str:
    tests = [run.test for run in result.runs if run.test is not None]
    if not tests:
        return ""
    unit = " nats per token" * (result.kind == "language")
    spread = f", the mean of {len(tests)} seeds ({_span(tests, result.kind)})" * (len(tests) > 1)
    return f"{_measure(result.kind)} is {_score(fmean(tests), result.kind)}{unit}{spread}."


def _agreement(result: RankResult) -> str:
    if len(result.runs) < 2:
        return "Agreement between seeds needs two or more. Add --seeds 2 to see how much is chance."
    pairs = [one for seed, row in enumerate(result.agreement) for one in row[:seed]]
    known = [one for one in pairs if one is not None]
    if not known:
        return "Agreement between seeds is undefined: no two of them have counts that vary by row."
    ends = f" on average ({min(known):.2f} to {max(known):.2f})" * (len(known) > 1)
    lacking = " A seed that gave every row the same count is left out." * (len(known) < len(pairs))
    return f"The counts of two seeds correlate at r = {fmean(known):.2f}{ends}.{lacking}"


def _place(exhibit: Exhibit) -> str:
    """A row of an array has no place but its number."""
    return "" if exhibit.place == f"row {exhibit.row}" else exhibit.place


def _events(exhibit: Exhibit) -> str:
    """A row that one seed never learned can have been forgotten in another."""
    counted = count(exhibit.forgetting_events, "event")
    if not exhibit.never_learned:
        return counted
    return f"{counted}, never learned in a seed" if exhibit.forgetting_events else "never learned"


def _visible(token: str) -> str:
    return "".join(_WHITE_SPACE.get(one, one if one.isprintable() else ascii(one)[1:-1]) for one in token)


def _pruning(result: PruneResult) -> Report:
    removed = "Only unforgettable rows."
    if not result.removed:
        removed = "Nothing. Without --remove only unforgettable rows go; give a share, such as --remove 30%."
    elif result.forgettable_removed:
        removed = (
            f"{count(result.forgettable_removed, 'row')} among them had been forgotten or never learned."
        )
    body = [_verification(result) if result.verification else None, Paragraph(removed, "Removed")]
    if result.kept:
        name = min(result.kept, key=result.kept.__getitem__)
        smallest = f'The smallest class left is "{name}", with {count(result.kept[name], "row")}.'
        body.append(Paragraph(smallest, "Classes"))
    return Report(
        f"Removed {result.removed:,} of {count(result.rows, 'row')} ({result.removed / result.rows:.1%}), "
        f"which leaves {result.rows - result.removed:,}.",
        body=[body, Notice("Result", items=_verdict(result))],
    )


def _verification(result: PruneResult) -> Content:
    sets, kind = result.verification.values(), result.kind
    rows = [
        Row(["Rows", *(f"{one.rows:,}" for one in sets)]),
        Row([_measure(kind), *(_score(fmean(one.tests), kind) for one in sets)], style="chosen"),
    ]
    if (seeds := max(len(one.tests) for one in sets)) > 1:
        rows.append(Row([f"Over {seeds:,} seeds", *(_span(one.tests, kind) for one in sets)]))
    key = table_key(
        "Loss is in nats per token, and lower is better." * (kind == "language"),
        "Each set had as many epochs, so a smaller one had fewer steps.",
    )
    return [Table(["", *(_SETS[name] for name in result.verification)], rows), key]


def _verdict(result: PruneResult) -> list[str]:
    """It claims no more than the seeds allow."""
    sets = result.verification
    if "pruned" not in sets:
        return ["Not verified. --verify retrains on this set, on as many random rows, and on all."]
    if not result.removed:
        return ["The three sets are the same, so there is nothing to compare."]
    rivals = {"all rows": sets.get("all"), "random removal": sets.get("random")}
    found = [_against(sets["pruned"], one, name, result) for name, one in rivals.items() if one]
    if len(sets["pruned"].tests) == 1:
        found.append("One seed proves little: another may differ by as much. Try --seeds 3.")
    return found


def _against(pruned: Retraining, other: Retraining, name: str, result: PruneResult) -> str:
    if not all(map(math.isfinite, [*pruned.tests, *other.tests])):
        return f"Against {name}, there is no comparison: a run diverged."
    language = result.kind == "language"

    def amount(value: float) -> str:
        return f"{value:.3f} nats" if language else f"{100 * value:.2f} points"

    lead = (fmean(pruned.tests) - fmean(other.tests)) * (-1 if language else 1)
    level = amount(abs(lead)) == amount(0)
    change = "level" if level else f"{amount(abs(lead))} {'better' if lead > 0 else 'worse'}"
    finding = f"Against {name}, the pruned set is {change}"
    spread = max(max(one.tests) - min(one.tests) for one in (pruned, other))
    if len(pruned.tests) == 1:
        return f"{finding}."
    if spread < ROUNDING:
        return f"{finding}. Every seed scored the same, which says no more than one seed."
    if level or abs(lead) <= spread + ROUNDING:
        return f"{finding}: within the spread over seeds ({amount(spread)}), which proves little."
    return f"{finding}: more than the spread over seeds ({amount(spread)})."


def _alternation(result: AlternateResult) -> Report:
    epochs, first = result.epochs, next(iter(result.experiments.values()))
    leading = result.experiments.get("by forgetting") or result.experiments["random"]
    changes = [
        f"{_half(leading, half)} {_change(*ends)}"
        for half in (0, 1)
        if (ends := _idle(leading, half, epochs))
    ]
    outcomes = [
        Box("outcome", [Heading(charts.TITLES[name]), Paragraph(_finding(one, epochs), style="finding")])
        for name, one in result.experiments.items()
    ]
    chart = on_page(lambda: Figure(charts.alternation(result)))
    return Report(
        f"While idle for {count(epochs, 'epoch')}, {' and '.join(changes)}."
        if changes
        else "Neither half was idle after it had been trained on.",
        lead=Paragraph(
            f"Two halves of {count(first.rows, 'row')} each, trained on alternately for "
            f"{count(charts.turns(first, epochs), 'turn')} of {count(epochs, 'epoch')}. "
            "Each experiment ran once, so a small difference may be chance."
        ),
        body=Section("", [Box("pair", outcomes), chart], id="turns"),
        command="examples alternate",
        subject=[result.model, "on", result.data],
        warnings=result.warnings,
        template=_TEMPLATE,
        glossary={"page": "alternate"},
    )


def _idle(experiment: Alternation, half: int, epochs: int) -> tuple[float, float] | None:
    """Mean accuracy at the start and the end of the half's idle turns. The wait for its first is not one."""
    waits = range(half + 1, charts.turns(experiment, epochs), 2)
    if not waits:
        return None
    start, end = (
        fmean(experiment.accuracy[(turn + past) * epochs][half] for turn in waits) for past in (0, 1)
    )
    return start, end


def _finding(experiment: Alternation, epochs: int) -> str:
    def about(half: int) -> str:
        if not (ends := _idle(experiment, half, epochs)):
            return f"{_half(experiment, half)} was never idle after training, which takes --turns {half + 2}"
        return f"{_half(experiment, half)} {_change(*ends)} ({ends[0]:.1%} to {ends[1]:.1%})"

    return f"In an average idle turn, {about(0)}; {about(1)}."


def _half(experiment: Alternation, half: int) -> str:
    return f"the {experiment.halves[half].removesuffix(' half').replace(' ', '-')} half"


def _change(start: float, end: float) -> str:
    size = points(abs(start - end))
    return "loses nothing" if size == points(0) else f"{'loses' if end < start else 'gains'} {size} points"
