"""Line charts over training steps, as inline SVG.

Names never enter the SVG. The page sets each legend as HTML, where any script has a font, a long name
wraps, and `$` or a leading underscore means nothing.
"""

import io
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean
from typing import Any

import matplotlib.style
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from keeptune.runs.records import CurvePoint, Role, RunData, StepLog

# After Okabe and Ito's colour-blind safe palette. The markers tell lines apart in black and white too.
COLOURS = ("#1f83c4", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8a8a8a", "#9467bd")
# Runs avoid blue and orange, which mean better and worse elsewhere on the page.
_RUN_COLOURS = ("#9467bd", "#009e73", "#8a8a8a", "#cc79a7")
MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼"}
INK = "#010101"  # swapped for `currentColor`, so axes and labels follow the page's light or dark theme
# An image cannot see the page behind it. This grey has a contrast of 4 or more with white and with black.
_INK_ON_ANY_PAPER = "#797f87"
_MOST_POINTS = 300
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.labelcolor": INK,
    "xtick.color": INK,
    "ytick.color": INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Key:
    name: str
    colour: str
    glyph: str


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: Markup
    legend: list[Key]


def run_charts(evidence: RunData) -> list[Chart]:
    """Learning and forgetting each get an axis: on one, forgetting would be a flat line."""
    log = evidence.log
    width = _bin_width(log)
    smoothing = f"Each point is the mean of {width:,} steps." if width > 1 else "On each step’s own batch."
    added = sorted({name for entry in log for name in entry.extra})
    charts = [
        _chart("Learning", "Change of loss. Lower is more learned.", _curves(evidence.curve, "learn")),
        _chart("Forgetting", "Change of loss. Higher is more forgotten.", _curves(evidence.curve, "keep")),
        _chart("Training loss", smoothing, {"": _binned(log)} if log else {}, change=False),
        _chart(
            "Loss added by methods", smoothing, {name: _binned(log, name) for name in added}, change=False
        ),
    ]
    return [chart for chart in charts if chart]


def comparison_charts(runs: dict[str, RunData]) -> list[Chart]:
    def means(role: Role) -> dict[str, Points]:
        return {name: _mean_curve(run.curve, role) for name, run in runs.items()}

    forgetting = "Mean change over the keep probes. Higher is more forgotten."
    charts = [
        _chart("Learning", "Change of loss. Lower is more learned.", means("learn"), colours=_RUN_COLOURS),
        _chart("Forgetting", forgetting, means("keep"), colours=_RUN_COLOURS),
    ]
    return [chart for chart in charts if chart]


def _curves(curve: list[CurvePoint], role: Role) -> dict[str, Points]:
    lines = defaultdict(list)
    for point in curve:
        if point.role == role:
            lines[point.probe].append((point.step, point.change))
    return {name: sorted(points) for name, points in lines.items()}


def _mean_curve(curve: list[CurvePoint], role: Role) -> Points:
    steps = defaultdict(list)
    for point in curve:
        if point.role == role:
            steps[point.step].append(point.change)
    return [(step, fmean(changes)) for step, changes in sorted(steps.items())]


def _bin_width(log: list[StepLog]) -> int:
    return max(1, math.ceil(len(log) / _MOST_POINTS))


def _binned(log: list[StepLog], method: str | None = None) -> Points:
    """Means over runs of steps, so the file is the same size however long the training was."""
    width = _bin_width(log)
    points = [
        (entry.step, entry.extra[method] if method else entry.loss)
        for entry in log
        if not method or method in entry.extra
    ]
    bins = [points[start : start + width] for start in range(0, len(points), width)]
    return [(fmean(step for step, _ in part), fmean(loss for _, loss in part)) for part in bins]


def _chart(
    title: str,
    caption: str,
    lines: dict[str, Points],
    *,
    change: bool = True,
    colours: Sequence[str] = COLOURS,
) -> Chart | None:
    if not any(lines.values()):
        return None
    name = title.lower().replace(" ", "-")
    legend = []
    with styled(name):
        figure = Figure(figsize=(4.4, 2.6))
        # Fixed margins, so that the steps of neighbouring charts line up.
        axes = figure.add_axes((0.12, 0.16, 0.85, 0.81))
        for (label, points), colour, marker in zip(lines.items(), cycle(colours), cycle(MARKERS)):
            if not points:
                continue
            marked = change or len(points) == 1
            axes.plot(
                *zip(*points, strict=True),
                color=colour,
                linewidth=1.5,
                marker=marker if marked else "",
                markersize=3.5,
                markevery=math.ceil(len(points) / 12),
            )
            if label:
                legend.append(Key(label, colour, MARKERS[marker] if marked else "━"))
        if change:
            axes.axhline(0, color=INK, linewidth=0.8, alpha=0.6, zorder=1)
            low, high = axes.get_ylim()
            axes.set_ylim(min(low, -0.002), max(high, 0.002))  # rounding noise stays flat
            axes.yaxis.set_major_formatter(FuncFormatter(signed_tick))
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(axis="y", color=INK, alpha=0.15, linewidth=0.6)
        return Chart(title, caption, inline_svg(figure, name), legend)


def styled(name: str) -> AbstractContextManager[None]:
    # "default" shuts out the user's matplotlibrc; the salt fixes ids that would otherwise be random.
    return matplotlib.style.context(["default", {**_STYLE, "svg.hashsalt": name}])


def signed_tick(value: float, _position: int) -> str:
    value = round(value, 9)
    return f"{value:+g}".replace("-", "−") if value else "0"


def standalone_svg(figure: Figure, name: str, *, fit: bool = False) -> str:
    return str(inline_svg(figure, name, fit=fit)).replace("currentColor", _INK_ON_ANY_PAPER)


def inline_svg(figure: Figure, name: str, *, fit: bool = False) -> Markup:
    """With `fit`, the image grows to hold what was drawn outside the figure."""
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    box = "tight" if fit else None
    figure.savefig(buffer, format="svg", transparent=True, metadata=no_metadata, bbox_inches=box)
    svg = buffer.getvalue()
    svg = svg[svg.index("<svg") :].replace(INK, "currentColor")
    # Every figure numbers its groups from 1, and ids must be unique in a page.
    return Markup(re.sub(r'<g id="', f'<g id="{name}-', svg))
