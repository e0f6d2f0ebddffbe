"""The pages of `examples rank` and `examples alternate`."""

from keeptune.jobs.examples.records import AlternateResult, RankResult
from keeptune.jobs.examples.report import alternation, plots, ranking
from keeptune.jobs.tasks.report.maps import HeatMap, Patch
from keeptune.progress import duration
from keeptune.reporting.formats import count, signed
from keeptune.reporting.page import templates
from keeptune.reporting.sharing import shareable


def render_ranking(result: RankResult, text: bool = True) -> str:
    """report.html. With `text=False` it holds no rows' text or images, tokens, paths or warnings."""
    if not text:
        blank = {"text": None, "png": None, "place": ""}
        galleries = {
            name: [one.model_copy(update=blank) for one in exhibits]
            for name, exhibits in result.galleries.items()
        }
        result = shareable(result, "data").model_copy(update={"galleries": galleries, "tokens": []})
    page = templates().get_template("examples_ranking.html")
    return page.render(
        result=result,
        text=text,
        ranking=ranking,
        duration=duration,
        charts=list(filter(None, [plots.histogram(result), plots.data_map(result)])),
        agreement=_agreement(result),
        settings=_settings(result),
    )


def render_alternation(result: AlternateResult, text: bool = True) -> str:
    """report.html. With `text=False` it holds no directories or warnings."""
    result = result if text else shareable(result, "data")
    page = templates().get_template("examples_alternation.html")
    return page.render(result=result, alternation=alternation, chart=alternation.curves(result).chart())


def _agreement(result: RankResult) -> HeatMap | None:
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
    return HeatMap("Agreement", "Pearson’s r of each pair.", "seed", seeds[:-1], rows[1:])


def _settings(result: RankResult) -> list[tuple[str, str]]:
    found = [("Model", result.model), ("Data", result.data), ("Method", result.method)]
    found.append(("Rows", f"{result.rows:,}, of {result.kind}"))
    if sizes := result.classes.values():
        least = f"{min(sizes):,} to " * (min(sizes) < max(sizes))
        found.append(("Classes", f"{len(sizes):,}, of {least}{count(max(sizes), 'row')} each"))
    return [*found, ("Training", f"{count(len(result.runs), 'seed')} of {count(result.epochs, 'epoch')}")]
