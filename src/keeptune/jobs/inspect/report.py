"""An inspection's report, with a chart of each figure against depth."""

import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

from keeptune.jobs.inspect.records import FIGURES, Figures, InspectResult, MatrixUpdate
from keeptune.reporting.blocks import (
    Box,
    Column,
    Content,
    Figure,
    Notice,
    Pairs,
    Paragraph,
    Section,
    Table,
    in_terminal,
    marked,
    on_page,
    table_key,
)
from keeptune.reporting.charts import (
    COLOURS,
    HALF_AXES,
    HALF_WIDTH,
    Key,
    Look,
    drawing,
    round_ticks,
    signed_tick,
    zero_line,
)
from keeptune.reporting.formats import count, typeset
from keeptune.reporting.privacy import base_name, model_name
from keeptune.reporting.report import Report
from keeptune.reporting.tables import faults

# Each column's figure, its heading on the page, and its heading in 80 columns.
_COLUMNS = [
    ("revert_loss", "Loss if reverted", "Revert"),
    ("update_norm", "Update size", "Size"),
    ("effective_rank", "Effective rank", "Rank"),
    ("intruders", "Intruders", "Intr."),
    ("cka", "CKA", "CKA"),
    ("activation_shift", "State shift", "Shift"),
    ("attention_entropy_after", "Attention entropy", "Att.H"),
    ("attention_shift", "Attention shift", "Att.sh"),
    ("knowledge_entropy_after", "Knowledge entropy", "Know.H"),
]
_FORMS = {"revert_loss": "+.4f", "effective_rank": ".1f", "stable_rank": ".1f", "intruders": ".0f"}
_KEY = (
    "Revert is the change of loss with that layer put back, in nats per token. Size and Shift are the "
    "relative change of its weights and its output; Intr. counts intruder dimensions; H is entropy, after. "
    "Outside is the embeddings, the final norm and the head."
)
_NO_CHANGE = 5e-5  # of loss: less than the figures show
_LOOKS = Look(COLOURS[7], "o"), Look(COLOURS[6], "s")  # not blue or orange, which mean better and worse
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


def render_inspection(result: InspectResult, *, text: bool = True) -> str:
    return build_report(result, text=text).html()


def build_report(result: InspectResult, *, text: bool = True) -> Report:
    """With `text=False` it holds none of the user's text or directories."""
    result = result if text else _without_text(result)
    whole = Pairs([(label, _shown(name, result.summary.get(name))) for name, label in FIGURES.items()])
    left_out = Paragraph("The owner’s text and paths were left out of this page.")
    return Report(
        _headline(result),
        lead=[
            Paragraph(_measured(result)),
            faults(result.faults),
            Notice("", items=result.notes, label="Note"),
            None if text else on_page(left_out),
        ],
        body=[
            on_page(
                lambda: _storage(result),
                Section("The whole model", whole, id="summary"),
                lambda: _chart_sections(result.layers),
                _matrices(result.matrices),
            ),
            _layers(result),
            in_terminal(whole),
        ],
        command="inspect",
        subject=[result.before, "→", result.after],
        warnings=result.warnings,
        warnings_about="about the data",
        template="jobs/inspect/report.jinja",
        headline_last=True,
    )


def _headline(result: InspectResult) -> str:
    parts = {f"layer {index}": layer for index, layer in enumerate(result.layers)}
    parts["what is outside the layers"] = result.outside
    rises = {name: rise for name, part in parts.items() if (rise := part.get("revert_loss")) is not None}
    if result.summary.get("update_norm") == 0:
        return "The two models have the same weights."
    if result.loss_before is None or result.loss_after is None or not rises:
        return "The loss is not finite, so the update cannot be located."
    subject = "this data" if result.data else "general text"
    change = result.loss_after - result.loss_before
    if abs(change) < _NO_CHANGE:
        return f"The update left the loss on {subject} as it was."
    if change > 0:
        name = min(rises, key=rises.__getitem__)
        cure = f"Reverting {name} recovers the most" if rises[name] < 0 else "No one revert lowers it"
        return f"The update raised the loss on {subject}. {cure}."
    name = max(rises, key=rises.__getitem__)
    cost = f"Reverting {name} costs the most" if rises[name] > 0 else "No one revert raises it"
    return f"The update lowered the loss on {subject}. {cost}."


def _measured(result: InspectResult) -> str:
    before, after = _shown("loss", result.loss_before), _shown("loss", result.loss_after)
    size = f"{count(result.items, 'row')}, {count(result.tokens, 'token')}"
    return f"Loss {before} -> {after} on {result.data or 'the built-in prose'} ({size})."


def _shown(name: str, value: float | None) -> str:
    return "n/a" if value is None else format(value, _FORMS.get(name, ".4f" if abs(value) < 1 else ".3f"))


def _layers(result: InspectResult) -> Section:
    rows = [
        [str(label), *(_shown(name, figures[name]) if name in figures else "" for name, _, _ in _COLUMNS)]
        for label, figures in [*enumerate(result.layers), ("outside", result.outside)]
    ]
    table = Table(["Layer", *(Column(heading, short) for _, heading, short in _COLUMNS)], rows)
    intro = "Layers count from 0, as in the names of the weights. Entropies are those after."
    return Section("Layer by layer", [table, table_key(_KEY)], intro, "layers")


def _matrices(matrices: list[MatrixUpdate]) -> Section:
    """A row for each kind of matrix, over the layers where it changed."""
    kinds = defaultdict(list)
    for matrix in matrices:
        kinds[matrix.name].append(matrix)

    def mean(name: str, group: list[MatrixUpdate]) -> str:
        values = [value for matrix in group if (value := getattr(matrix, name)) is not None]
        return _shown(name, fmean(values) if values else None)

    rows = [
        [
            kind,
            str(len(group)),
            *(mean(name, group) for name in ("update_norm", "effective_rank", "stable_rank")),
            str(max(matrix.full_rank for matrix in group)),
            str(sum(matrix.intruders for matrix in group)),
        ]
        for kind, group in kinds.items()
    ]
    headings = ["Layers changed", "Update size", "Effective rank", "Stable rank", "Full rank", "Intruders"]
    intro = "Means over the layers where that matrix changed. Intruders are summed."
    return Section("Matrix by matrix", Table(["Matrix", *headings], rows), intro, "matrices")


def _storage(result: InspectResult) -> Section:
    caption = "Change of loss when that layer alone is put back. Higher stores more."
    intro = marked(
        "Layers work together, so these changes need not add up to the whole. Reverting what is outside the "
        "layers (the embeddings, the final norm and the head) changes the loss by <b>{}</b>.",
        typeset(_shown("revert_loss", result.outside.get("revert_loss"))),
    )
    chart = _chart("Loss with each layer reverted", caption, {"": "revert_loss"}, result.layers, wide=True)
    title = "Where the domain is stored" if result.data else "Where general text is affected"
    return Section(title, chart, intro, "storage")


def _chart_sections(layers: list[Figures]) -> Content:
    return [
        Section(title, Box("pair charts", [_chart(*chart, layers) for chart in charts]))
        for title, charts in _CHARTS.items()
    ]


def _chart(
    title: str, caption: str, lines: Mapping[str, str], layers: list[Figures], *, wide: bool = False
) -> Figure | None:
    if all(layer.get(figure) is None for figure in lines.values() for layer in layers):
        return None
    counts = "intruders" in lines.values()
    if counts and not any(layer.get("intruders") for layer in layers):
        caption = f"None in any layer. {caption}"
    with drawing(title, caption, 2.8 if wide else 2.6, width=9.0 if wide else HALF_WIDTH) as chart:
        axes = chart.figure.add_axes((0.08, 0.16, 0.91, 0.81) if wide else HALF_AXES)
        for order, (label, key) in enumerate(lines.items()):
            look = _LOOKS[order]
            values = [math.nan if (value := layer.get(key)) is None else value for layer in layers]
            if wide or counts:
                axes.bar(range(len(layers)), values, color=look.colour, width=0.7, zorder=2)
            else:
                axes.plot(values, color=look.colour, lw=1.5, marker=look.marker, ms=3, zorder=3 - order)
            if label:
                chart.legend.append(Key(label, look))
        low, high = axes.get_ylim()
        if _FROM_ZERO.intersection(lines.values()):
            axes.set_ylim(0, max(1.05 * high, 1 if counts else _SMALLEST_SPAN))
        elif high - low < _SMALLEST_SPAN:
            start = high - _SMALLEST_SPAN if low > _SMALLEST_SPAN else low  # CKA must not seem to pass 1
            axes.set_ylim(start, start + _SMALLEST_SPAN)
        axes.ticklabel_format(axis="y", useOffset=False, style="plain")
        if wide:
            zero_line(axes)
            axes.yaxis.set_major_formatter(signed_tick)
        axes.set(xlim=(-0.6, len(layers) - 0.4), xlabel="layer")
        axes.xaxis.set_major_locator(round_ticks(16 if wide else 8, integer=True, least=1))
        axes.yaxis.set_major_locator(round_ticks(5, integer=counts))
        axes.grid(axis="y")
    return Figure(chart)


def _without_text(result: InspectResult) -> InspectResult:
    """Warnings can quote rows, and an adapter's fault holds paths."""
    hidden = {"message": "The adapter names another base. The details are in result.json."}
    models = {"before": result.before, "after": result.after}
    return result.model_copy(
        update={side: model_name(name) for side, name in models.items()}
        | {
            "data": result.data and base_name(result.data),
            "faults": [f.model_copy(update=hidden) if f.kind == "adapter" else f for f in result.faults],
            "warnings": [],
        }
    )
