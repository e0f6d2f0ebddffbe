"""A ranking's histogram and data map."""

import math
import re
from itertools import pairwise

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from keeptune.jobs.examples.records import RankResult
from keeptune.reporting.charts import COLOURS, INK, Chart, Key, inline_svg, styled
from keeptune.reporting.formats import count

_SIZE = 4.4, 3.1
_STEADY, _FORGOTTEN, _NEVER = COLOURS[0], COLOURS[1], COLOURS[6]
_BAND_COLOURS = _STEADY, COLOURS[4], _FORGOTTEN, "#a23fb5"
_MOST_BARS = 40
_FLOOR = 0.6  # of the log axis, so that a bar of one row has a height
# A point of a path, up to the tenths: a screen shows nothing finer.
_LONG_POINT = re.compile(r"^([ML] \d+(?:\.\d)?)\d* (\d+(?:\.\d)?)\d* $", re.MULTILINE)


def bars(histogram: list[int]) -> tuple[int, list[int]]:
    """How many counts a bar spans, and the rows in each, from one event up."""
    width = max(1, math.ceil((len(histogram) - 1) / _MOST_BARS))
    return width, [sum(histogram[start : start + width]) for start in range(1, len(histogram), width)]


def histogram(result: RankResult) -> Chart:
    steady, (width, heights) = sum(result.histogram[:1]), bars(result.histogram)
    with styled("histogram"):
        figure = Figure(figsize=_SIZE)
        axes = figure.add_axes((0.12, 0.14, 0.71, 0.83), yscale="log")
        apart = figure.add_axes((0.87, 0.14, 0.11, 0.83), sharey=axes)
        axes.set_ylim(_FLOOR, 1.5 * max(10, steady, result.never_learned, *heights))
        _bars(axes, [(1 - width) / 2], [steady], width, _STEADY)
        _bars(
            axes,
            [(1 + width) / 2 + place * width for place in range(len(heights))],
            heights,
            width,
            _FORGOTTEN,
        )
        _bars(apart, [0], [result.never_learned], 1, _NEVER)
        reach = max(len(heights), 4) * width
        ticks = MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]).tick_values(0, reach)
        axes.set(xticks=ticks, xlabel="forgetting events", ylabel="rows")
        axes.set_xlim(0.4 - width, reach + 0.6)
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_minor_locator(NullLocator())
        apart.set(xlim=(-1, 1), xticks=[0], xticklabels=["never\nlearned"])
        apart.tick_params(labelleft=False)
        svg = inline_svg(figure, "histogram")
    caption = "Rows by their events over all seeds, on a log scale."
    caption += f" Past zero, a bar spans {width:,} counts." * (width > 1)
    keys = {"unforgettable": _STEADY, "forgotten": _FORGOTTEN, "never learned": _NEVER}
    return Chart("Forgetting events", caption, svg, [Key(name, colour, "■") for name, colour in keys.items()])


def _bars(axes: Axes, places: list[float], heights: list[int], width: int, colour: str) -> None:
    for place, height in zip(places, heights, strict=True):
        if height:
            axes.bar(place, height - _FLOOR, 0.85 * width, _FLOOR, color=colour, zorder=2)
    axes.grid(axis="y", color=INK, alpha=0.15, linewidth=0.6)


def bands(events: list[int]) -> list[tuple[int, int]]:
    """The least and most events of each colour: none, and then about a third each of the forgotten rows."""
    forgotten = sorted(filter(None, events))
    ends = {forgotten[math.ceil(len(forgotten) * third / 3) - 1] for third in (1, 2, 3) if forgotten}
    return [(low + 1, high) for low, high in pairwise([-1, 0, *sorted(ends)])]


def data_map(result: RankResult) -> Chart | None:
    rows = [row for row in result.data_map if all(map(math.isfinite, row))]
    if not rows:
        return None
    legend = []
    with styled("map"):
        figure = Figure(figsize=_SIZE)
        axes = figure.add_axes((0.12, 0.14, 0.85, 0.83))
        for (low, high), colour in zip(bands([row[2] for row in rows]), _BAND_COLOURS, strict=False):
            if spots := [(across, up) for across, up, events in rows if low <= events <= high]:
                _dots(axes, spots, colour, size=3 if len(rows) > 200 else 5)
                legend.append(Key(f"{low:,} to " * (low < high) + count(high, "event"), colour, "●"))
        reach = max(0.1, *(row[0] for row in rows))
        axes.set(
            xlabel="variability", ylabel="confidence", xlim=(-0.02 * reach, 1.04 * reach), ylim=(-0.02, 1.02)
        )
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.grid(color=INK, alpha=0.15, linewidth=0.6)
        svg = inline_svg(figure, "map")
    sample = f"A sample of {count(len(rows), 'row')}." if len(rows) < result.rows else "Every row."
    caption = f"{sample} Easy ones lie at the top, hard ones at the bottom, and ambiguous ones to the right."
    return Chart("Data map", caption, Markup(_LONG_POINT.sub(r"\1 \2", svg)), legend)


def _dots(axes: Axes, spots: list[tuple[float, float]], colour: str, size: float) -> None:
    """One path of round-capped strokes of no length, which is far smaller than as many markers."""
    path = Path(np.repeat(spots, 2, axis=0), [Path.MOVETO, Path.LINETO] * len(spots))
    path.should_simplify = False
    axes.add_artist(
        PathPatch(path, fill=False, color=colour, lw=size, capstyle="round", alpha=0.8, snap=False, zorder=2)
    )
