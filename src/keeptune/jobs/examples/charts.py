"""The charts of the `examples` commands: a ranking's histogram and data map, and the halves in turn."""

import math
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import EngFormatter, NullLocator, PercentFormatter

from keeptune.jobs.examples.records import AlternateResult, Alternation, RankResult
from keeptune.reporting.charts import COLOURS, HALF_WIDTH, Drawing, Key, Look, drawing, round_ticks
from keeptune.reporting.formats import count

_STEADY, _FORGOTTEN, _NEVER = COLOURS[0], COLOURS[1], COLOURS[6]
_BAND_COLOURS = _STEADY, COLOURS[4], _FORGOTTEN, "#a23fb5"
_MOST_BARS = 40
_FLOOR = 0.6  # of the log axis, so that a bar of one row has a height
TITLES = {"random": "Random halves", "by forgetting": "Split by forgetting"}
# Blue and orange are for the halves that differ in kind, as in a ranking's charts.
_LOOKS = {"random": (Look.number(2), Look.number(3)), "by forgetting": (Look.number(0), Look.number(1))}
_MOST_MARKERS = 16


def bars(histogram: list[int]) -> tuple[int, list[int]]:
    """How many counts a bar spans, and the rows in each, from one event up."""
    width = max(1, math.ceil((len(histogram) - 1) / _MOST_BARS))
    return width, [sum(histogram[start : start + width]) for start in range(1, len(histogram), width)]


def histogram(result: RankResult) -> Drawing:
    steady, (width, heights) = sum(result.histogram[:1]), bars(result.histogram)
    caption = "Rows by their events over all seeds, on a log scale."
    caption += f" Past zero, a bar spans {width:,} counts." * (width > 1)
    keys = {"unforgettable": _STEADY, "forgotten": _FORGOTTEN, "never learned": _NEVER}
    with drawing("Forgetting events", caption, 3.1, width=HALF_WIDTH) as chart:
        chart.legend = [Key(name, Look(colour, "s")) for name, colour in keys.items()]
        axes = chart.figure.add_axes((0.12, 0.14, 0.71, 0.83), yscale="log")
        apart = chart.figure.add_axes((0.87, 0.14, 0.11, 0.83), sharey=axes)
        axes.set_ylim(_FLOOR, 1.5 * max(10, steady, result.never_learned, *heights))
        _bars(axes, [(1 - width) / 2], [steady], width, _STEADY)
        places = [(1 + width) / 2 + place * width for place in range(len(heights))]
        _bars(axes, places, heights, width, _FORGOTTEN)
        _bars(apart, [0], [result.never_learned], 1, _NEVER)
        reach = max(len(heights), 4) * width
        ticks = round_ticks(7, integer=True).tick_values(0, reach)
        axes.set(xticks=ticks, xlabel="forgetting events", ylabel="rows")
        axes.set_xlim(0.4 - width, reach + 0.6)
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_minor_locator(NullLocator())
        apart.set(xlim=(-1, 1), xticks=[0], xticklabels=["never\nlearned"])
        apart.tick_params(labelleft=False)
    return chart


def _bars(axes: Axes, places: list[float], heights: list[int], width: int, colour: str) -> None:
    for place, height in zip(places, heights, strict=True):
        if height:
            axes.bar(place, height - _FLOOR, 0.85 * width, _FLOOR, color=colour, zorder=2)
    axes.grid(axis="y")


def bands(events: list[int]) -> list[tuple[int, int]]:
    """The least and most events of each colour: none, and then about a third each of the forgotten rows."""
    forgotten = sorted(filter(None, events))
    ends = {forgotten[math.ceil(len(forgotten) * third / 3) - 1] for third in (1, 2, 3) if forgotten}
    return [(low + 1, high) for low, high in pairwise([-1, 0, *sorted(ends)])]


def data_map(result: RankResult) -> Drawing | None:
    rows = [row for row in result.data_map if all(map(math.isfinite, row))]
    if not rows:
        return None
    sample = f"A sample of {count(len(rows), 'row')}." if len(rows) < result.rows else "Every row."
    caption = f"{sample} Easy ones lie at the top, hard ones at the bottom, and ambiguous ones to the right."
    with drawing("Data map", caption, 3.1, width=HALF_WIDTH) as chart:
        chart.coarse = True
        axes = chart.figure.add_axes((0.12, 0.14, 0.85, 0.83))
        for (low, high), colour in zip(bands([row[2] for row in rows]), _BAND_COLOURS, strict=False):
            if spots := [(across, up) for across, up, events in rows if low <= events <= high]:
                _dots(axes, spots, colour, size=3 if len(rows) > 200 else 5)
                events = f"{low:,} to " * (low < high) + count(high, "event")
                chart.legend.append(Key(events, Look(colour, "o")))
        reach = max(0.1, *(row[0] for row in rows))
        axes.set(
            xlabel="variability", ylabel="confidence", xlim=(-0.02 * reach, 1.04 * reach), ylim=(-0.02, 1.02)
        )
        axes.xaxis.set_major_locator(round_ticks(6))
        axes.grid(True)
    return chart


def _dots(axes: Axes, spots: list[tuple[float, float]], colour: str, size: float) -> None:
    """One path of round-capped strokes of no length, which is far smaller than as many markers."""
    path = Path(np.repeat(spots, 2, axis=0), [Path.MOVETO, Path.LINETO] * len(spots))
    path.should_simplify = False
    axes.add_artist(
        PathPatch(path, fill=False, color=colour, lw=size, capstyle="round", alpha=0.8, snap=False, zorder=2)
    )


def turns(experiment: Alternation, epochs: int) -> int:
    return (len(experiment.accuracy) - 1) // epochs


def alternation(result: AlternateResult) -> Drawing:
    caption = (
        "Accuracy on each half’s own rows; epoch 0 is before training. A turn is shaded in the colour of the "
        "half that is being trained on, while the other is idle."
    )
    with drawing("Two halves, trained on in turn", caption, 3.3, name="alternation") as chart:
        margins = {"left": 0.075, "right": 0.985, "bottom": 0.13, "top": 0.92, "wspace": 0.07}
        (panels,) = chart.figure.subplots(
            1, len(result.experiments), sharey=True, squeeze=False, gridspec_kw=margins
        )
        for axes, (name, experiment) in zip(panels, result.experiments.items(), strict=True):
            _halves(axes, experiment, result.epochs, _LOOKS[name])
            axes.set_title(TITLES[name])
            chart.legend += map(Key, experiment.halves, _LOOKS[name])
        panels[0].set_ylabel("accuracy")
    return chart


def _halves(axes: Axes, experiment: Alternation, epochs: int, looks: tuple[Look, Look]) -> None:
    for turn in range(turns(experiment, epochs)):
        axes.axvspan(turn * epochs, (turn + 1) * epochs, color=looks[turn % 2].colour, alpha=0.11, lw=0)
    every = max(1, len(experiment.accuracy) // _MOST_MARKERS)
    for values, look in zip(zip(*experiment.accuracy, strict=True), looks, strict=True):
        axes.plot(
            values, color=look.colour, lw=1.5, marker=look.marker, ms=3.5, markevery=every, clip_on=False
        )
    axes.set(xlabel="epoch", xlim=(0, max(1, len(experiment.accuracy) - 1)), ylim=(0, 1))
    axes.xaxis.set_major_locator(round_ticks(8, integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="y")
