"""Accuracy by epoch. The facts to learn stand beside the withheld ones, on the same axis."""

import os
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes

from keeptune.jobs.facts import findings
from keeptune.jobs.facts.records import NOT_TO_FORGET, STALE, TO_LEARN, WITHHELD, FactArm, FactsResult
from keeptune.reporting.charts import INK, Drawing, Key, Look, drawing, round_ticks, value_axis, zero_line

_GAIN = "gain"
_PANELS = {
    TO_LEARN: "To learn",
    WITHHELD: "Withheld: their documents were never read",
    _GAIN: "Real gain: learned minus withheld",
    NOT_TO_FORGET: "Not to forget",
}
_UPDATE_PANELS = {
    TO_LEARN: "New answers",
    WITHHELD: "Withheld: new answers that were never read",
    STALE: "Stale answers: lower is better",
    NOT_TO_FORGET: "Neighbouring answers",
}
_LEAST_SPAN = 0.1  # so that one fact more or less does not fill an axis
_MOST_MARKERS = 10


def save_curves(result: FactsResult, path: str | os.PathLike[str]) -> Path:
    """Write the curves as one SVG, with their legend and caption."""
    return curves(result).save(path)


def curves(result: FactsResult) -> Drawing:
    panels = _UPDATE_PANELS if findings.updates(result) else _PANELS
    caption = (
        "The share of answer tokens that are right; epoch 0 is before training. The dashed line is guessing "
        "each relation’s commonest answer. A ring marks a method’s highest accuracy, whose epoch is picked "
        "on these same facts. The upper charts share a scale; the lower ones have their own."
    )
    with drawing("Epoch by epoch", caption, 5.2, name="curves") as chart:
        chart.legend = [Key(arm.method, Look.number(index)) for index, arm in enumerate(result.arms)]
        chart.footnote = f"{findings.sizes(result)}."
        margins = {"left": 0.07, "right": 0.985, "bottom": 0.08, "top": 0.95, "wspace": 0.17, "hspace": 0.3}
        grid = dict(
            zip(panels, chart.figure.subplots(2, 2, sharex=True, gridspec_kw=margins).flat, strict=True)
        )
        grid[WITHHELD].sharey(grid[TO_LEARN])
        for name, axes in grid.items():
            for arm, (_, look) in zip(result.arms, chart.legend, strict=True):
                _draw(axes, arm, name, look)
            axes.set_title(panels[name])
            axes.xaxis.set_major_locator(round_ticks(9, integer=True))
            axes.tick_params(labelbottom=True)
        for name in TO_LEARN, WITHHELD:
            grid[name].axhline(result.guess.value, color=INK, linestyle="--", linewidth=1, zorder=1)
        place = grid[WITHHELD].get_yaxis_transform()
        grid[WITHHELD].annotate(
            "guessing", (0.01, result.guess.value), (0, 3), place, "offset points", color=INK, size=8
        )
        if _GAIN in grid:
            zero_line(grid[_GAIN])
        for name, axes in grid.items():
            _axis(axes, name, result)
        for name in list(grid)[2:]:
            grid[name].set_xlabel("epoch")
    return chart


def _values(arm: FactArm, name: str) -> list[float]:
    if name != _GAIN:
        return [fmean(reading.accuracy[name]) for reading in arm.curve]
    leads = [one - other for one, other in zip(_values(arm, TO_LEARN), _values(arm, WITHHELD), strict=True)]
    return [lead - leads[0] for lead in leads]


def _draw(axes: Axes, arm: FactArm, name: str, look: Look) -> None:
    epochs = [reading.epoch for reading in arm.curve]
    every = max(1, len(epochs) // _MOST_MARKERS)
    axes.plot(
        epochs, _values(arm, name), color=look.colour, lw=1.4, marker=look.marker, ms=4, markevery=every
    )
    if name == TO_LEARN:
        axes.plot(arm.top.epoch, arm.top.accuracy.value, "o", color=look.colour, fillstyle="none", ms=11)


def _axis(axes: Axes, name: str, result: FactsResult) -> None:
    upper = name in (TO_LEARN, WITHHELD)
    drawn = [
        value
        for arm in result.arms
        for one in ((TO_LEARN, WITHHELD) if upper else [name])
        for value in _values(arm, one)
    ]
    high = max([*drawn, _LEAST_SPAN, result.guess.value * upper])
    low = 0.0 if upper else min(*drawn, high - _LEAST_SPAN)
    value_axis(axes, "" if name in (WITHHELD, NOT_TO_FORGET) else "accuracy", among=[low, high])
