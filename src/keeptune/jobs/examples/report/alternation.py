"""Training on two halves in turn: what each loses while it is idle, in words and as a chart."""

import os
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from keeptune.jobs.examples.records import AlternateResult, Alternation
from keeptune.jobs.study.report.drawing import WIDTH, Drawing, Look
from keeptune.jobs.tasks.report.figures import points
from keeptune.reporting.charts import INK, styled
from keeptune.reporting.formats import count

TITLES = {"random": "Random halves", "by forgetting": "Split by forgetting"}
ONE_RUN = "Each experiment ran once, so a small difference may be chance."
_NAME = "alternation"
# Blue and orange are for the halves that differ in kind, as in a ranking's charts.
_LOOKS = {"random": (Look.number(2), Look.number(3)), "by forgetting": (Look.number(0), Look.number(1))}
_MOST_MARKERS = 16


def turns(experiment: Alternation, epochs: int) -> int:
    return (len(experiment.accuracy) - 1) // epochs


def idle(experiment: Alternation, half: int, epochs: int) -> tuple[float, float] | None:
    """Mean accuracy at the start and the end of the half's idle turns. The wait for its first is not one."""
    waits = range(half + 1, turns(experiment, epochs), 2)
    if not waits:
        return None
    start, end = (
        fmean(experiment.accuracy[(turn + past) * epochs][half] for turn in waits) for past in (0, 1)
    )
    return start, end


def headline(result: AlternateResult) -> str:
    leading = result.experiments.get("by forgetting") or result.experiments["random"]
    changes = [
        f"{_half(leading, half)} {_change(*ends)}"
        for half in (0, 1)
        if (ends := idle(leading, half, result.epochs))
    ]
    if not changes:
        return "Neither half was idle after it had been trained on."
    return f"While idle for {count(result.epochs, 'epoch')}, {' and '.join(changes)}."


def finding(experiment: Alternation, epochs: int) -> str:
    def about(half: int) -> str:
        if not (ends := idle(experiment, half, epochs)):
            return f"{_half(experiment, half)} was never idle after training, which takes --turns {half + 2}"
        return f"{_half(experiment, half)} {_change(*ends)} ({ends[0]:.1%} to {ends[1]:.1%})"

    return f"In an average idle turn, {about(0)}; {about(1)}."


def sizes(result: AlternateResult) -> str:
    first = next(iter(result.experiments.values()))
    return (
        f"Two halves of {count(first.rows, 'row')} each, trained on alternately for "
        f"{count(turns(first, result.epochs), 'turn')} of {count(result.epochs, 'epoch')}."
    )


def save_alternation(result: AlternateResult, path: str | os.PathLike[str]) -> Path:
    """Write both experiments as one SVG, with their legend and caption."""
    return curves(result).save(path)


def curves(result: AlternateResult) -> Drawing:
    with styled(_NAME):
        figure = Figure(figsize=(WIDTH, 3.3))
        margins = {"left": 0.075, "right": 0.985, "bottom": 0.13, "top": 0.92, "wspace": 0.07}
        (panels,) = figure.subplots(
            1, len(result.experiments), sharey=True, squeeze=False, gridspec_kw=margins
        )
        for axes, (name, experiment) in zip(panels, result.experiments.items(), strict=True):
            _draw(axes, experiment, result.epochs, _LOOKS[name])
            axes.set_title(TITLES[name], color=INK, size=9, weight="bold", loc="left")
        panels[0].set_ylabel("accuracy")
    legend = [
        key for name, one in result.experiments.items() for key in zip(one.halves, _LOOKS[name], strict=True)
    ]
    caption = (
        "Accuracy on each half’s own rows; epoch 0 is before training. A turn is shaded in the colour of the "
        "half that is being trained on, while the other is idle."
    )
    return Drawing(
        _NAME, "Two halves, trained on in turn", caption, figure, legend, f"{sizes(result)} {ONE_RUN}"
    )


def _draw(axes: Axes, experiment: Alternation, epochs: int, looks: tuple[Look, Look]) -> None:
    for turn in range(turns(experiment, epochs)):
        axes.axvspan(turn * epochs, (turn + 1) * epochs, color=looks[turn % 2].colour, alpha=0.11, lw=0)
    every = max(1, len(experiment.accuracy) // _MOST_MARKERS)
    for values, look in zip(zip(*experiment.accuracy, strict=True), looks, strict=True):
        axes.plot(
            values, color=look.colour, lw=1.5, marker=look.marker, ms=3.5, markevery=every, clip_on=False
        )
    axes.set(xlabel="epoch", xlim=(0, max(1, len(experiment.accuracy) - 1)), ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="y", color=INK, alpha=0.15, linewidth=0.6)


def _half(experiment: Alternation, half: int) -> str:
    return f"the {experiment.halves[half].removesuffix(' half').replace(' ', '-')} half"


def _change(start: float, end: float) -> str:
    size = points(abs(start - end))
    return "loses nothing" if size == points(0) else f"{'loses' if end < start else 'gains'} {size} points"
