"""What a study's charts share: each is drawn once, and then set in the page or in a file of its own."""

import os
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from keeptune.reporting.charts import COLOURS, INK, MARKERS, Chart, Key, inline_svg, standalone_svg, styled
from keeptune.reporting.formats import printable
from keeptune.runs.atomic import write_text

WIDTH = 8.4  # inches
_LEAST_SPAN = 0.01  # nats; without it, rounding noise would fill an axis
_LINE = 135  # characters of caption in that width


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str

    @classmethod
    def number(cls, index: int) -> "Look":
        return cls(COLOURS[index % len(COLOURS)], list(MARKERS)[index % len(MARKERS)])


@dataclass(frozen=True)
class Drawing:
    name: str  # of its file, and unique in the page
    title: str
    caption: str
    figure: Figure
    legend: list[tuple[str, Look]]
    footnote: str = ""  # what a file must say for itself, and the page says in a table

    def chart(self) -> Chart:
        keys = [Key(name, look.colour, MARKERS[look.marker]) for name, look in self.legend]
        with styled(self.name):
            return Chart(self.title, self.caption, inline_svg(self.figure, self.name), keys)

    def save(self, path: str | os.PathLike[str]) -> Path:
        file = Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, self.file())
        return file

    def file(self) -> str:
        """An SVG with its title, legend and caption, which stay on the figure."""
        keys = [Line2D([], [], color=look.colour, marker=look.marker, ls="") for _, look in self.legend]
        labels = [_wrapped(name) for name, _ in self.legend]
        columns = max(1, _LINE // (12 + max(map(len, labels), default=0)))
        with styled(self.name), warnings.catch_warnings():
            # The text stays text, so it is the viewer's fonts that count.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            texts = [self.figure.text(0.01, 1.02, _wrapped(self.title), color=INK, size=11, weight="bold")]
            bottom = 0.0
            if keys:
                legend = self.figure.legend(
                    keys, labels, loc="upper left", bbox_to_anchor=(0, 0), ncols=columns, frameon=False
                )
                texts += legend.get_texts()
            for text in texts:
                text.set(parse_math=False, color=INK)
            if keys:
                bottom = legend.get_window_extent().y0 / self.figure.bbox.height
            caption = "\n".join(map(_wrapped, filter(None, [self.caption, self.footnote])))
            self.figure.text(0.01, bottom - 0.02, caption, color=INK, size=8, va="top", parse_math=False)
            return standalone_svg(self.figure, self.name, fit=True)


def loss_axis(axes: Axes, label: str, side: str = "y", among: Sequence[float] = (), least: float = 0) -> None:
    """Call it after plotting. With `among`, the axis spans those losses and not all that was drawn."""
    axis, set_limits = (axes.yaxis, axes.set_ylim) if side == "y" else (axes.xaxis, axes.set_xlim)
    axes.autoscale_view()
    low, high = axis.get_view_interval()
    if among:
        room = 0.06 * (max(among) - min(among))
        low, high = min(among) - room, max(among) + room
    lacking = max(0.0, max(least, _LEAST_SPAN) - (high - low)) / 2
    set_limits(low - lacking, high + lacking)
    axis.set_major_locator(MaxNLocator("auto", min_n_ticks=3, steps=[1, 2, 5, 10]))
    axis.set_label_text(label)
    axes.ticklabel_format(axis="y" if side == "y" else "x", useOffset=False)
    axis.grid(color=INK, alpha=0.15, linewidth=0.6)


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), _LINE)
