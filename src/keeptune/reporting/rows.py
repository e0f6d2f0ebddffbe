"""The section of a run's report on the training rows to look at."""

from keeptune.reporting.blocks import (
    Content,
    Heading,
    Paragraph,
    Quote,
    Said,
    Section,
    folded,
    in_terminal,
    on_page,
)
from keeptune.reporting.formats import count
from keeptune.runs.records import Reason, RowsToLookAt, Suspect, TrainingRow

# The title of each reason, its label in the terminal, and what it rests on.
_REASONS: dict[Reason, tuple[str, str, str]] = {
    "wrong": (
        "Likely wrong answers",
        "Suspect",
        "Their loss was far above that of the rows trained beside them, or their prompts resemble those of "
        "another answer. A rare case that is right can look the same.",
    ),
    "hard": ("Hard to learn", "Hard", "Their loss was far above that of the rows trained beside them."),
    "conflict": ("Like prompts with conflicting answers", "Conflict", "The model cannot easily learn both."),
    "forgotten": (
        "Learned, then forgotten",
        "Forgot",
        "The model once gave each answer a probability above a half, and at the last sight below a quarter.",
    ),
}
_UNFOLDED, _LISTED = 4, 5


def rows_section(rows: RowsToLookAt) -> Content:
    total = sum(rows.counts.values())
    summary = (
        f"{total or 'None'} of the {count(rows.ranked, 'row')} read in training. rows.csv ranks them all."
    )
    page: list[Content] = []
    terminal: list[Content] = [Heading(f"Rows to look at: {total:,} of {rows.ranked:,}, in rows.csv")]
    for reason, (title, label, grounds) in _REASONS.items():
        if not (number := rows.counts.get(reason)):
            continue
        suspects = [one for one in rows.shown if one.reason == reason]
        page += [
            Heading(title, number),
            Paragraph(grounds, style="notes"),
            folded(list(map(_quote, suspects)), _UNFOLDED, number),
        ]
        places = ", ".join(_place(one.row) for one in suspects[:_LISTED])
        more = f" and {number - _LISTED:,} more" * (number > _LISTED)
        terminal.append(Paragraph(f"{title}: {places}{more}.", label))
    content = [on_page(Paragraph(summary), page), in_terminal(terminal if total else None)]
    return Section("Rows to look at", content, id="rows")


def _place(row: TrainingRow) -> str:
    return f"{row.file} line {row.line}" if row.file else f"line {row.line}"


def _quote(suspect: Suspect) -> Content:
    row, other = suspect.row, suspect.conflict
    source = _place(row) if row.file else _place(row).capitalize()
    if row.answer is None:
        return Paragraph(f"{source}{f', against {_place(other)}' if other else ''}.", style="notes")
    if not row.prompt:
        return Quote(source, row.answer)
    answers = [Said("Answer", row.answer, "bad")]
    if other:
        answers += [
            Said(f"Prompt of {_place(other)}", other.prompt or ""),
            Said("Its answer", other.answer or ""),
        ]
    return Quote(source, row.prompt, answers, stacked=True)
