"""The chart of learning against forgetting: a point for each run, with its intervals and its cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from keeptune.progress import duration
from keeptune.reporting.charts import (
    INK,
    Drawing,
    Key,
    Look,
    drawing,
    interval_bars,
    line_legend,
    signed_tick,
    value_axis,
    zero_line,
)
from keeptune.reporting.formats import METRICS, undominated
from keeptune.runs.records import Metric

_LARGEST_MARK, _SMALLEST_MARK = 130, 12  # square points
# Protected runs forget a small share of what plain ones do, and would pile up on a linear axis.
_LINEAR_UP_TO = 0.01
_LOGARITHMIC_ABOVE = 0.2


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


def frontier_chart(
    points: Sequence[Point],
    *,
    budget: float | None = None,
    chosen: str | None = None,
    file: Path | None = None,
    metric: Metric | None = None,
) -> Drawing:
    """With `file`, the chart is also saved there.

    `budget` is an allowed relative rise of perplexity, and `chosen` the label of a point to ring. With a
    `metric`, learning is the rise of that task score.
    """
    if not points:
        raise ValueError("A frontier needs at least one point.")
    groups = dict.fromkeys(point.group for point in points)
    looks = {group: Look.number(index) for index, group in enumerate(groups)}
    logarithmic = max(abs(point.forgetting) for point in points) > _LOGARITHMIC_ABOVE
    least, most = (duration(end(point.seconds for point in points)) for end in (min, max))
    caption = (
        "Up and to the left is better. Bars are 95% intervals. A mark’s area is its time, "
        f"{most if least == most else f'from {least} to {most}'}. "
        "Outlined marks, joined by steps, are the frontier: no other run is better on both."
    ) + f" Forgetting is on a logarithmic scale beyond {_LINEAR_UP_TO}." * logarithmic
    with drawing("Learning against forgetting", caption, 4.6, name="frontier") as chart:
        chart.legend = [Key(*pair) for pair in looks.items()]
        axes = chart.figure.add_axes((0.085, 0.11, 0.9, 0.83))
        guides = _draw(axes, points, looks, chosen)
        if budget is not None:
            line = axes.axvline(math.log1p(budget), color=INK, ls="--", lw=1)
            guides[f"budget of {100 * budget:g}%"] = line
        zero_line(axes, "x")
        line_legend(axes, guides)
        _label_axes(axes, logarithmic, metric)
    if file:
        chart.save(file)
    return chart


def _draw(
    axes: Axes, points: Sequence[Point], looks: dict[str, Look], chosen: str | None
) -> dict[str, Line2D]:
    """Return the lines that are no group, by their name in a legend."""
    guides = {}
    longest = max(point.seconds for point in points) or 1.0
    pairs = [(point.learning, point.forgetting) for point in points]
    marks = undominated(pairs)
    for point, on_frontier in zip(points, marks, strict=True):
        look, x, y = looks[point.group], point.forgetting, point.learning
        interval_bars(axes, x, y, look, point.forgetting_interval, point.learning_interval)
        size = math.sqrt(max(_SMALLEST_MARK, _LARGEST_MARK * point.seconds / longest))
        axes.plot(x, y, look.marker, color=look.colour, ms=size, mec=INK, mew=1.4 * on_frontier, zorder=3)
        if point.label == chosen:
            axes.plot(x, y, "o", color=INK, fillstyle="none", markersize=19)
            guides["recommended"] = Line2D([], [], color=INK, marker="o", fillstyle="none", ms=10, ls="")

    ys, xs = (list(values) for values in zip(*sorted(compress(pairs, marks)), strict=True))
    rightmost = max(point.forgetting_interval[1] for point in points)
    (guides["frontier"],) = axes.step(
        [*xs, max(rightmost, xs[-1])], [*ys, ys[-1]], where="post", color=INK, alpha=0.8, lw=1.8, zorder=1
    )
    return guides


def _label_axes(axes: Axes, logarithmic: bool, metric: Metric | None) -> None:
    forgetting = "Forgetting: rise of loss, nats per token"
    if logarithmic:
        axes.set_xscale("symlog", linthresh=_LINEAR_UP_TO, linscale=0.5)
        low, high = axes.get_xlim()
        ticks = [digit * _LINEAR_UP_TO * 10**power for power in range(6) for digit in (1, 3)]
        axes.set_xticks([x for x in (0, *ticks, *(-tick for tick in ticks)) if low <= x <= high])
        axes.set_xlabel(f"{forgetting} (log scale)")
        axes.minorticks_off()
        axes.xaxis.grid(True)
    else:
        value_axis(axes, forgetting, "x")
    axes.xaxis.set_major_formatter(signed_tick)
    learning = f"rise of the task score, {METRICS[metric]}" if metric else "fall of loss, nats per token"
    value_axis(axes, f"Learning: {learning}")
    if metric:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
