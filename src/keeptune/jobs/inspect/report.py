"""An inspection as a page, and in the terminal."""

from collections import defaultdict
from statistics import fmean

from rich.console import Group, RenderableType
from rich.text import Text

from keeptune.jobs.inspect.records import FIGURES, InspectResult, MatrixUpdate
from keeptune.jobs.inspect.report_charts import layer_charts, storage_chart
from keeptune.reporting import formats
from keeptune.reporting.page import templates
from keeptune.reporting.sharing import base_name, model_name
from keeptune.reporting.terminal import bare_table, labelled, safe_text, spaced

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


def render_inspection(result: InspectResult, *, text: bool = True) -> str:
    """report.html. With `text=False` it holds none of the user's text or directories."""
    result = result if text else _without_text(result)
    template = templates().get_template("inspection.html")
    return template.render(
        result=result,
        headline=_headline(result),
        measured=_measured(result),
        text_left_out=not text,
        summary=_summary(result),
        storage=storage_chart(result.layers),
        outside=_shown("revert_loss", result.outside.get("revert_loss")),
        sections=layer_charts(result.layers),
        matrices=_matrix_rows(result.matrices),
        headings=[heading for _, heading, _ in _COLUMNS],
        layers=_layer_rows(result),
    )


def inspection_summary(result: InspectResult) -> RenderableType:
    table = bare_table()
    for heading in "Layer", *(heading for _, _, heading in _COLUMNS):
        table.add_column(heading, justify="right", overflow="fold")
    for row in _layer_rows(result):
        table.add_row(*row)
    remarks = [(Text("FAULT", "red"), safe_text(fault.message, "red")) for fault in result.faults]
    remarks += [(Text("Note"), safe_text(note)) for note in result.notes]
    return spaced(
        [
            Group(table, Text(_KEY, "dim")),
            labelled([(Text(label), Text(value)) for label, value in _summary(result)]),
            Group(safe_text(_headline(result), "bold"), safe_text(_measured(result))),
            *([labelled(remarks)] if remarks else []),
        ]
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
    size = f"{formats.count(result.items, 'row')}, {formats.count(result.tokens, 'token')}"
    return f"Loss {before} -> {after} on {result.data or 'the built-in prose'} ({size})."


def _shown(name: str, value: float | None) -> str:
    return "n/a" if value is None else format(value, _FORMS.get(name, ".4f" if abs(value) < 1 else ".3f"))


def _summary(result: InspectResult) -> list[tuple[str, str]]:
    return [(label, _shown(name, result.summary.get(name))) for name, label in FIGURES.items()]


def _layer_rows(result: InspectResult) -> list[list[str]]:
    return [
        [str(label), *(_shown(name, figures[name]) if name in figures else "" for name, _, _ in _COLUMNS)]
        for label, figures in [*enumerate(result.layers), ("outside", result.outside)]
    ]


def _matrix_rows(matrices: list[MatrixUpdate]) -> list[list[str]]:
    """A row for each kind of matrix, over the layers where it changed."""
    kinds = defaultdict(list)
    for matrix in matrices:
        kinds[matrix.name].append(matrix)

    def mean(name: str, group: list[MatrixUpdate]) -> str:
        values = [value for matrix in group if (value := getattr(matrix, name)) is not None]
        return _shown(name, fmean(values) if values else None)

    return [
        [
            kind,
            str(len(group)),
            *(mean(name, group) for name in ("update_norm", "effective_rank", "stable_rank")),
            str(max(matrix.full_rank for matrix in group)),
            str(sum(matrix.intruders for matrix in group)),
        ]
        for kind, group in kinds.items()
    ]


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
