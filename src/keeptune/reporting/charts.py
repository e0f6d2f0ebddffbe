"""Charts as SVG: what they all share, and those of a run.

A user's names never enter a page's SVG. The page sets each legend as HTML, where any script has a font, a
long name wraps, and `$` or a leading underscore means nothing.
"""

import io
import math
import os
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from keeptune.reporting.formats import printable
from keeptune.runs.atomic import write_text
from keeptune.runs.records import CurvePoint, ProbeResult, Role, RunData, StepLog

# After Okabe and Ito's colour-blind safe palette. The markers tell lines apart in black and white too.
COLOURS = ("#1f83c4", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8a8a8a", "#9467bd")
# Runs avoid blue and orange, which mean better and worse elsewhere on the page.
_RUN_COLOURS = ("#9467bd", "#009e73", "#8a8a8a", "#cc79a7")
_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼"}
INK = "#010101"  # swapped for `currentColor`, so axes and labels follow the page's light or dark theme
# An image cannot see the page behind it. This grey has a contrast of 4 or more with white and with black.
_INK_ON_ANY_PAPER = "#797f87"

WIDTH, HALF_WIDTH = 8.4, 4.4  # inches
HALF_AXES = 0.12, 0.16, 0.85, 0.81  # fixed margins, so that neighbouring charts line up
_LEAST_SPAN = 0.01  # nats; without it, rounding noise would fill an axis and look like change
_CAPTION_CHARACTERS = 135  # in a line of the full width
_MOST_POINTS = 300
_LONG_POINT = re.compile(r"^([ML] \d+(?:\.\d)?)\d* (\d+(?:\.\d)?)\d* $", re.MULTILINE)
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "font.size": 9,
    **dict.fromkeys(["axes.labelcolor", "axes.titlecolor", "xtick.color", "ytick.color", "grid.color"], INK),
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "grid.alpha": 0.15,
    "grid.linewidth": 0.6,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str  # empty for a bare line

    @classmethod
    def number(cls, index: int) -> "Look":
        """With eight colours and five markers, forty series look different."""
        return cls(COLOURS[index % len(COLOURS)], list(_MARKERS)[index % len(_MARKERS)])


class Key(NamedTuple):
    name: str
    look: Look

    @property
    def colour(self) -> str:
        return self.look.colour

    @property
    def glyph(self) -> str:
        return _MARKERS.get(self.look.marker, "━")


@dataclass
class Drawing:
    """A chart that is drawn once, and then set in a page or saved as a file."""

    name: str  # of its file, and unique in the page
    title: str
    caption: str
    figure: Figure
    legend: list[Key] = field(default_factory=list)
    footnote: str = ""  # what a file must say for itself, and the page says in a table
    coarse: bool = False  # paths are cut to tenths of a point, which halves the size of a scatter plot

    @property
    def wide(self) -> bool:
        return self.figure.get_figwidth() > HALF_WIDTH

    @property
    def svg(self) -> Markup:
        """For a page, without the title, the legend and the caption."""
        with styled(self.name):
            svg = _svg(self.figure, self.name)
        return Markup(_LONG_POINT.sub(r"\1 \2", svg) if self.coarse else svg)

    def file(self) -> str:
        """An SVG that has them."""
        figure, bottom = self.figure, 0.0
        keys = [Line2D([], [], color=look.colour, marker=look.marker, ls="") for _, look in self.legend]
        labels = [_wrapped(name) for name, _ in self.legend]
        columns = max(1, _CAPTION_CHARACTERS // (12 + max(map(len, labels), default=0)))
        plain: dict[str, Any] = {"color": INK, "parse_math": False}
        with styled(self.name), warnings.catch_warnings():
            # The text stays text, so it is the viewer's fonts that count.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            added: list[Any] = [
                figure.text(0.01, 1.02, _wrapped(self.title), size=11, weight="bold", **plain)
            ]
            if keys:
                legend = figure.legend(
                    keys, labels, loc="upper left", bbox_to_anchor=(0, 0), ncols=columns, frameon=False
                )
                for text in legend.get_texts():
                    text.set(**plain)
                added.append(legend)
                bottom = legend.get_window_extent().y0 / figure.bbox.height
            caption = "\n".join(map(_wrapped, filter(None, [self.caption, self.footnote])))
            added.append(figure.text(0.01, bottom - 0.02, caption, size=8, va="top", **plain))
            svg = standalone_svg(figure, self.name, fit=True)
        for artist in added:
            artist.remove()
        return svg

    def save(self, path: str | os.PathLike[str]) -> Path:
        file = Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, self.file())
        return file


@contextmanager
def drawing(
    title: str, caption: str, height: float, *, width: float = WIDTH, name: str = ""
) -> Iterator[Drawing]:
    """An empty chart, with keeptune's style in force while it is drawn."""
    name = name or title.lower().replace(" ", "-")
    with styled(name):
        yield Drawing(name, title, caption, Figure(figsize=(width, height)))


def styled(name: str) -> AbstractContextManager[None]:
    # "default" shuts out the user's matplotlibrc; the salt fixes ids that would otherwise be random.
    return matplotlib.style.context(["default", {**_STYLE, "svg.hashsalt": name}])


def standalone_svg(figure: Figure, name: str, *, fit: bool = False) -> str:
    """With `fit`, the image grows to hold what was drawn outside the figure."""
    return _svg(figure, name, fit).replace("currentColor", _INK_ON_ANY_PAPER)


def _svg(figure: Figure, name: str, fit: bool = False) -> str:
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    box = "tight" if fit else None
    figure.savefig(buffer, format="svg", transparent=True, metadata=no_metadata, bbox_inches=box)
    svg = buffer.getvalue()
    svg = svg[svg.index("<svg") :].replace(INK, "currentColor")
    # Every figure numbers its groups from 1, and ids must be unique in a page.
    return svg.replace('<g id="', f'<g id="{name}-')


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), _CAPTION_CHARACTERS)


def round_ticks(most: int | Literal["auto"], *, integer: bool = False, least: int = 2) -> MaxNLocator:
    return MaxNLocator(most, integer=integer, steps=[1, 2, 5, 10], min_n_ticks=least)


def signed_tick(value: float, _position: float = 0) -> str:
    value = round(value, 9)
    return f"{value:+g}".replace("-", "−") if value else "0"


def zero_line(axes: Axes, side: Literal["x", "y"] = "y") -> None:
    (axes.axhline if side == "y" else axes.axvline)(0, color=INK, linewidth=0.8, alpha=0.6, zorder=1)


def interval_bars(
    axes: Axes, x: float, y: float, look: Look, across: Sequence[float] | None, up: Sequence[float] | None
) -> None:
    for xs, ys in (across, (y, y)), ((x, x), up):
        if xs and ys:
            axes.plot(xs, ys, color=look.colour, linewidth=0.9, alpha=0.55)


def line_legend(axes: Axes, lines: dict[str, Line2D]) -> None:
    """Above the axes, for lines that are no series and so have no name of the user's."""
    place: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0.2}
    axes.legend(list(lines.values()), list(lines), ncols=len(lines), frameon=False, labelcolor=INK, **place)


def value_axis(
    axes: Axes, label: str, side: Literal["x", "y"] = "y", among: Sequence[float] = (), least: float = 0
) -> None:
    """Call it after plotting. It spans `least` or more: the values `among`, or else all that was drawn."""
    axis, set_limits = (axes.yaxis, axes.set_ylim) if side == "y" else (axes.xaxis, axes.set_xlim)
    axes.autoscale_view()
    low, high = axis.get_view_interval()
    if among:
        room = 0.06 * (max(among) - min(among))
        low, high = min(among) - room, max(among) + room
    lacking = max(0.0, max(least, _LEAST_SPAN) - (high - low)) / 2
    set_limits(low - lacking, high + lacking)
    axis.set_major_locator(round_ticks("auto", least=3))
    axis.set_label_text(label)
    axes.ticklabel_format(axis=side, useOffset=False)
    axis.grid(True)


@dataclass(frozen=True)
class Scale:
    """The axis behind the intervals that a run's page draws inside its tables."""

    low: float
    high: float

    @classmethod
    def around(cls, probes: Iterable[ProbeResult], mark: float | None = None) -> "Scale":
        """Wide enough for zero, for every interval, and for `mark`."""
        values = [0.0, mark or 0.0, *(x for probe in probes for x in (probe.change, *probe.change_interval))]
        low, high = min(filter(math.isfinite, values)), max(filter(math.isfinite, values))
        span, middle = max(high - low, _LEAST_SPAN), (low + high) / 2
        return cls(middle - 0.56 * span, middle + 0.56 * span)

    def at(self, value: float) -> str:
        """A position along the axis, as a CSS percentage."""
        share = (value - self.low) / (self.high - self.low) if math.isfinite(value) else 1.0
        return f"{100 * share:.2f}%"

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = round_ticks(5).tick_values(self.low, self.high)
        return [(round(float(x), 9), signed_tick(x)) for x in values if self.low <= x <= self.high]


def run_charts(run_data: RunData) -> list[Drawing]:
    """Learning and forgetting each get an axis: on one, forgetting would be a flat line."""
    log, curve = run_data.log, run_data.curve
    width = max(1, math.ceil(len(log) / _MOST_POINTS))
    smoothing = f"Each point is the mean of {width:,} steps." if width > 1 else "On each step’s own batch."
    methods = sorted({name for entry in log for name in entry.extra})
    added = {name: _binned(log, width, name) for name in methods}
    charts = [
        _over_steps("Learning", "Change of loss. Lower is more learned.", _curves(curve, "learn")),
        _over_steps("Forgetting", "Change of loss. Higher is more forgotten.", _curves(curve, "keep")),
        _over_steps("Training loss", smoothing, {"": _binned(log, width)}, change=False),
        _over_steps("Loss added by methods", smoothing, added, change=False),
    ]
    return [chart for chart in charts if chart]


def comparison_charts(runs: dict[str, RunData]) -> list[Drawing]:
    def chart(title: str, caption: str, role: Role) -> Drawing | None:
        means = {name: _mean_curve(run.curve, role) for name, run in runs.items()}
        return _over_steps(title, caption, means, colours=_RUN_COLOURS)

    charts = [
        chart("Learning", "Change of loss. Lower is more learned.", "learn"),
        chart("Forgetting", "Mean change over the keep probes. Higher is more forgotten.", "keep"),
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


def _binned(log: list[StepLog], width: int, method: str | None = None) -> Points:
    """Means over `width` steps, so the file is the same size however long the training was."""
    points = [
        (entry.step, entry.extra[method] if method else entry.loss)
        for entry in log
        if not method or method in entry.extra
    ]
    bins = [points[start : start + width] for start in range(0, len(points), width)]
    return [(fmean(step for step, _ in part), fmean(loss for _, loss in part)) for part in bins]


def _over_steps(
    title: str, caption: str, lines: dict[str, Points], change: bool = True, colours: Sequence[str] = COLOURS
) -> Drawing | None:
    if not any(lines.values()):
        return None
    with drawing(title, caption, 2.6, width=HALF_WIDTH) as chart:
        axes = chart.figure.add_axes(HALF_AXES)
        for (label, points), colour, marker in zip(lines.items(), cycle(colours), cycle(_MARKERS)):
            if not points:
                continue
            look, every = Look(colour, marker * (change or len(points) == 1)), math.ceil(len(points) / 12)
            steps, losses = zip(*points, strict=True)
            axes.plot(steps, losses, color=colour, lw=1.5, marker=look.marker, ms=3.5, markevery=every)
            if label:
                chart.legend.append(Key(label, look))
        if change:
            zero_line(axes)
            low, high = axes.get_ylim()
            axes.set_ylim(min(low, -0.002), max(high, 0.002))  # rounding noise stays flat
            axes.yaxis.set_major_formatter(signed_tick)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(round_ticks(6, integer=True, least=1))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_locator(round_ticks(5))
        axes.grid(axis="y")
    return chart
