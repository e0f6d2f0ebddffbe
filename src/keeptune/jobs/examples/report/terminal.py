"""The `examples` commands in the terminal. Laid out for 80 columns, in plain ASCII."""

from statistics import fmean

from rich.console import Group, RenderableType
from rich.text import Text

from keeptune.jobs.examples.records import AlternateResult, PruneResult, RankResult
from keeptune.jobs.examples.report import alternation, pruning, ranking
from keeptune.jobs.sweep.report import sentences
from keeptune.reporting.formats import count
from keeptune.reporting.terminal import bare_table, safe_text, spaced

_MOST_ROWS = 5
_MOST_TOKENS = 8
_SETS = {"all": "All", "pruned": "Pruned", "random": "Random"}


def examples_summary(result: RankResult | PruneResult | AlternateResult) -> RenderableType:
    """The warnings are left out: they were printed as they arose."""
    if isinstance(result, RankResult):
        return _ranking(result)
    return _pruning(result) if isinstance(result, PruneResult) else _alternation(result)


def _ranking(result: RankResult) -> RenderableType:
    tokens = ", ".join(f"{one.token!r} ({one.forgetting_events:,})" for one in result.tokens[:_MOST_TOKENS])
    lines = [
        ("Rows", ranking.split(result)),
        ("Test", ranking.tested(result)),
        ("Seeds", f"{ranking.shrinking(result)} {ranking.agreement(result)}"),
        ("Tokens", tokens and f"The most forgotten, with their events: {tokens}."),
        (
            "Note",
            "Events are counted per token and summed per row. " * (result.kind == "language")
            + ranking.LOWER_BOUNDS,
        ),
    ]
    return spaced([safe_text(ranking.headline(result), "bold"), sentences(lines), *_suspects(result)])


def _suspects(result: RankResult) -> list[RenderableType]:
    gallery = ranking.suspects(result)
    if not (exhibits := gallery.exhibits[:_MOST_ROWS]):
        return []
    columns = {
        "Row": [str(one.row) for one in exhibits],
        "Where": [ranking.place(one) for one in exhibits],
        "Label": [one.label or "" for one in exhibits],
        "Predicted": [one.predicted or "" for one in exhibits],
        "Forgetting": [ranking.events(one) for one in exhibits],
    }
    filled, table = {heading: cells for heading, cells in columns.items() if any(cells)}, bare_table()
    for heading in filled:
        table.add_column(heading, overflow="fold")
    for cells in zip(*filled.values(), strict=True):
        table.add_row(*map(safe_text, cells))
    caution = "" if result.kind == "language" else ", to check by eye, not a verdict"
    return [Group(Text(f"{gallery.title}{caution}:"), table)]


def _pruning(result: PruneResult) -> RenderableType:
    lines = [("Removed", pruning.removed(result)), ("Classes", pruning.smallest_class(result))]
    lines += [("Result", sentence) for sentence in pruning.verdict(result)]
    table = [_verification(result)] if result.verification else []
    return spaced([safe_text(pruning.headline(result), "bold"), *table, sentences(lines)])


def _verification(result: PruneResult) -> RenderableType:
    sets, kind, table = result.verification.values(), result.kind, bare_table()
    table.add_column(no_wrap=True)
    for name in result.verification:
        table.add_column(_SETS[name], justify="right", no_wrap=True)
    table.add_row("Rows", *(f"{one.rows:,}" for one in sets))
    table.add_row(
        ranking.measure(kind), *(ranking.score(fmean(one.tests), kind) for one in sets), style="bold"
    )
    seeds = max(len(one.tests) for one in sets)
    if seeds > 1:
        table.add_row(f"Over {count(seeds, 'seed')}", *(ranking.span(one.tests, kind) for one in sets))
    key = "Loss is in nats a token, and lower is better. " * (kind == "language")
    return Group(table, Text(f"{key}Each set had as many epochs, so a smaller one had fewer steps.", "dim"))


def _alternation(result: AlternateResult) -> RenderableType:
    lines = [("Training", alternation.sizes(result))]
    lines += [
        (name.capitalize(), alternation.finding(one, result.epochs))
        for name, one in result.experiments.items()
    ]
    return spaced(
        [safe_text(alternation.headline(result), "bold"), sentences([*lines, ("Note", alternation.ONE_RUN)])]
    )
