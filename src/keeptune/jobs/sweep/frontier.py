"""Learning against forgetting: a point for each run, with its intervals and its cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, cycle
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from keeptune.progress import duration
from keeptune.reporting.charts import (
    COLOURS,
    INK,
    MARKERS,
    Chart,
    Key,
    inline_svg,
    signed_tick,
    standalone_svg,
    styled,
)
from keeptune.reporting.formats import METRICS, printable
from keeptune.runs.records import Metric

_NAME = "frontier"
_LARGEST_MARK = 130  # square points, for the run that took longest
_SMALLEST_MARK = 12
_LEAST_SPAN = 0.01  # nats; without it, rounding noise would fill an axis
# Protected runs forget a small share of what plain ones do, and would pile up on a linear axis.
_LINEAR_UP_TO = 0.01
_WIDE = 0.2


@dataclass(frozen=True)
class Point:
    """Forgetting is a rise of loss, in nats per token. Learning is its fall, or a rise of the task score."""

    label: str
    group: str
    learning: float
    learning_interval: tuple[float, float]
    forgetting: float
    forgetting_interval: tuple[float, float]
    seconds: float


def undominated(pairs: Sequence[tuple[float, float]]) -> list[bool]:
    """For each (learning, forgetting): is no other pair as good on both, and better on one?"""
    return [
        not any(other != pair and other[0] >= pair[0] and other[1] <= pair[1] for other in pairs)
        for pair in pairs
    ]


def frontier_chart(
    points: Sequence[Point],
    *,
    budget: float | None = None,
    chosen: str | None = None,
    file: Path | None = None,
    metric: Metric | None = None,
) -> Chart:
    """The chart for a page. With `file`, it is also written there as an SVG that holds its own legend.

    `budget` is an allowed relative rise of perplexity, and `chosen` the label of a point to ring. With a
    `metric`, learning is the rise of that task score.
    """
    if not points:
        raise ValueError("A frontier needs at least one point.")
    groups = dict.fromkeys(point.group for point in points)
    # Eight colours and five markers: forty groups before a pair comes again.
    looks = dict(zip(groups, zip(cycle(COLOURS), cycle(MARKERS)), strict=False))
    with styled(_NAME):
        figure = Figure(figsize=(8.4, 4.4))
        axes = figure.add_axes((0.085, 0.115, 0.9, 0.87))
        guides = _draw(axes, points, looks, budget, chosen)
        if metric:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.set_ylabel(f"Learning: rise of the task score, {METRICS[metric]}")
        svg = inline_svg(figure, _NAME)
        if file:
            axes.set_position((0.085, 0.115, 0.66, 0.87))
            _add_legend(figure, looks, guides, _cost(points))
            file.write_text(standalone_svg(figure, _NAME), encoding="utf-8")
    caption = (
        f"Up and to the left is better. Bars are 95% intervals. {_cost(points)}. "
        "Outlined marks, joined by steps, are the frontier: no other run is better on both."
    )
    if axes.get_xscale() == "symlog":
        caption += f" Forgetting is on a logarithmic scale beyond {_LINEAR_UP_TO}."
    legend = [Key(group, colour, MARKERS[marker]) for group, (colour, marker) in looks.items()]
    return Chart("Learning against forgetting", caption, svg, legend)


def _draw(
    axes: Axes,
    points: Sequence[Point],
    looks: dict[str, tuple[str, str]],
    budget: float | None,
    chosen: str | None,
) -> dict[str, Any]:
    """Return the lines that are no group, by their name in a legend."""
    wide = max(abs(point.forgetting) for point in points) > _WIDE
    if wide:
        axes.set_xscale("symlog", linthresh=_LINEAR_UP_TO, linscale=0.5)
    guides: dict[str, Any] = {}
    longest = max(point.seconds for point in points) or 1.0
    pairs = [(point.learning, point.forgetting) for point in points]
    marks = undominated(pairs)
    for point, on_frontier in zip(points, marks, strict=True):
        colour, marker = looks[point.group]
        x, y = point.forgetting, point.learning
        axes.plot(point.forgetting_interval, (y, y), color=colour, linewidth=0.9, alpha=0.55)
        axes.plot((x, x), point.learning_interval, color=colour, linewidth=0.9, alpha=0.55)
        size = math.sqrt(max(_SMALLEST_MARK, _LARGEST_MARK * point.seconds / longest))
        axes.plot(x, y, marker, color=colour, ms=size, mec=INK, mew=1.4 * on_frontier, zorder=3)
        if point.label == chosen:
            (guides["recommended"],) = axes.plot(x, y, "o", color=INK, fillstyle="none", markersize=19)

    best = sorted(compress(pairs, marks))
    ys, xs = (list(values) for values in zip(*best, strict=True))
    rightmost = max(point.forgetting_interval[1] for point in points)
    (guides["frontier"],) = axes.step(
        [*xs, max(rightmost, xs[-1])], [*ys, ys[-1]], where="post", color=INK, alpha=0.8, lw=1.8, zorder=1
    )
    if budget is not None:
        guides[f"budget of {100 * budget:g}%"] = axes.axvline(math.log1p(budget), color=INK, ls="--", lw=1)
    axes.axvline(0, color=INK, linewidth=0.8, alpha=0.6, zorder=1)
    _dress(axes, wide)
    return guides


def _dress(axes: Axes, wide: bool) -> None:
    for limits, set_limits in (axes.get_xlim(), axes.set_xlim), (axes.get_ylim(), axes.set_ylim):
        lacking = max(0.0, _LEAST_SPAN - (limits[1] - limits[0])) / 2
        set_limits(limits[0] - lacking, limits[1] + lacking)
    if wide:
        low, high = axes.get_xlim()
        ticks = [digit * _LINEAR_UP_TO * 10**power for power in range(6) for digit in (1, 3)]
        axes.set_xticks([x for x in (0, *ticks, *(-tick for tick in ticks)) if low <= x <= high])
        axes.minorticks_off()
    else:
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(signed_tick))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set_xlabel(f"Forgetting: rise of loss, nats a token{' (log scale)' if wide else ''}")
    axes.set_ylabel("Learning: fall of loss, nats a token")
    axes.grid(color=INK, alpha=0.15, linewidth=0.6)


def _add_legend(figure: Figure, looks: dict[str, tuple[str, str]], guides: dict[str, Any], cost: str) -> None:
    keys = [Line2D([], [], color=colour, marker=marker, linestyle="") for colour, marker in looks.values()]
    legend = figure.legend(
        [*keys, *guides.values()],
        [*map(printable, looks), *guides],
        loc="upper left",
        bbox_to_anchor=(0.755, 1),
        frameon=False,
        labelcolor=INK,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    for handle, name in zip(legend.legend_handles[len(keys) :], guides, strict=True):
        if name == "recommended" and isinstance(handle, Line2D):
            handle.set_markersize(10)
    note = f"Bars: 95% intervals\n{cost}".replace(", ", ",\n")
    figure.text(0.768, 0.02, note, color=INK, fontsize=8, linespacing=1.4)


def _cost(points: Sequence[Point]) -> str:
    least, most = (duration(end(point.seconds for point in points)) for end in (min, max))
    return f"A mark’s area is its time, {most if least == most else f'from {least} to {most}'}"
