"""An inspection's figures against depth, as inline SVG."""

import math
from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from keeptune.jobs.inspect.records import Figures
from keeptune.reporting.charts import COLOURS, INK, MARKERS, Chart, Key, inline_svg, signed_tick, styled

# Neither is blue or orange, which mean better and worse.
_STYLES = (COLOURS[7], "o"), (COLOURS[6], "s")
_WIDE, _HALF = (9.0, 2.8), (4.4, 2.6)
_SMALLEST_SPAN = 0.002  # of an axis, so that rounding noise stays flat
_FROM_ZERO = {"update_norm", "effective_rank", "intruders", "activation_shift", "attention_shift"}


def _sides(name: str) -> dict[str, str]:
    return {"after": f"{name}_after", "before": f"{name}_before"}


# By section: each chart's title, its caption, and the figure of each of its lines.
_CHARTS: dict[str, list[tuple[str, str, dict[str, str]]]] = {
    "The update": [
        ("Size", "Relative to the layer’s weights before.", {"": "update_norm"}),
        (
            "Rank",
            "Mean over the layer’s changed matrices.",
            {"effective": "effective_rank", "stable": "stable_rank"},
        ),
        ("Intruder dimensions", "Summed over the layer’s matrices, ten at most in each.", {"": "intruders"}),
    ],
    "Hidden states": [
        ("Similarity", "CKA of each layer’s output. 1 is the same geometry.", {"": "cka"}),
        ("Shift", "Relative change of each layer’s output.", {"": "activation_shift"}),
        ("Typical activation", "Root mean square.", _sides("activation_rms")),
        ("Largest activation", "In absolute value.", _sides("activation_peak")),
    ],
    "Attention and neurons": [
        ("Attention entropy", "In nats. Lower is more focused.", _sides("attention_entropy")),
        ("Attention shift", "The share of attention that moved.", {"": "attention_shift"}),
        ("Attention on the first token", "As a share of all attention.", _sides("first_token_attention")),
        ("Knowledge entropy", "In nats. Lower relies on fewer MLP neurons.", _sides("knowledge_entropy")),
    ],
}


def storage_chart(layers: list[Figures]) -> Chart | None:
    caption = "Change of loss when that layer alone is put back. Higher stores more."
    return _chart("Loss with each layer reverted", caption, {"": "revert_loss"}, layers, wide=True)


def layer_charts(layers: list[Figures]) -> dict[str, list[Chart]]:
    """By section. A figure that no layer has gets no chart."""
    sections = {
        heading: [chart for spec in specs if (chart := _chart(*spec, layers))]
        for heading, specs in _CHARTS.items()
    }
    return {heading: charts for heading, charts in sections.items() if charts}


def _chart(
    title: str, caption: str, lines: Mapping[str, str], layers: list[Figures], *, wide: bool = False
) -> Chart | None:
    if all(layer.get(figure) is None for figure in lines.values() for layer in layers):
        return None
    name = title.lower().replace(" ", "-")
    counts = "intruders" in lines.values()
    if counts and not any(layer.get("intruders") for layer in layers):
        caption = f"None in any layer. {caption}"
    legend = []
    with styled(name):
        figure = Figure(figsize=_WIDE if wide else _HALF)
        axes = figure.add_axes((0.08, 0.16, 0.91, 0.81) if wide else (0.12, 0.16, 0.85, 0.81))
        for order, (label, key) in enumerate(lines.items()):
            colour, marker = _STYLES[order]
            values = [math.nan if (value := layer.get(key)) is None else value for layer in layers]
            if wide or counts:
                axes.bar(range(len(layers)), values, color=colour, width=0.7, zorder=2)
            else:
                axes.plot(values, color=colour, linewidth=1.5, marker=marker, markersize=3, zorder=3 - order)
            if label:
                legend.append(Key(label, colour, MARKERS[marker]))
        low, high = axes.get_ylim()
        if _FROM_ZERO.intersection(lines.values()):
            axes.set_ylim(0, max(1.05 * high, 1 if counts else _SMALLEST_SPAN))
        elif high - low < _SMALLEST_SPAN:
            start = high - _SMALLEST_SPAN if low > _SMALLEST_SPAN else low  # CKA must not seem to pass 1
            axes.set_ylim(start, start + _SMALLEST_SPAN)
        axes.ticklabel_format(axis="y", useOffset=False, style="plain")
        if wide:
            axes.axhline(0, color=INK, linewidth=0.8, alpha=0.6)
            axes.yaxis.set_major_formatter(FuncFormatter(signed_tick))
        axes.set_xlim(-0.6, len(layers) - 0.4)
        axes.set_xlabel("layer")
        ticks = MaxNLocator(16 if wide else 8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
        axes.xaxis.set_major_locator(ticks)
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=counts, steps=[1, 2, 5, 10]))
        axes.grid(axis="y", color=INK, alpha=0.15, linewidth=0.6)
        return Chart(title, caption, inline_svg(figure, name), legend)
