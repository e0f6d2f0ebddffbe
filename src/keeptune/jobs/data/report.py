"""The preview of a data file, for the terminal."""

from rich.text import Text

from keeptune.jobs.data.records import Example, Preview, fair_share
from keeptune.progress import literal
from keeptune.reporting.blocks import Content, Heading, Paragraph, table_key
from keeptune.reporting.formats import count
from keeptune.reporting.report import Report

_EXAMPLES = 3
_MOST_CHARACTERS = 1200
# Colour does not survive a pipe, so signs mark the loss too.
_OPEN, _CLOSE = "[[", "]]"


def build_report(preview: Preview) -> Report:
    lengths, repeat = preview.lengths, "repeats" if preview.duplicates == 1 else "repeat"
    lead = [
        Paragraph(f"{count(preview.rows, 'usable row')}; {preview.duplicates:,} {repeat} an earlier one."),
        Paragraph(
            f"Length in {lengths.unit}: shortest {lengths.shortest:,}, median {lengths.median:,}, "
            f"longest {lengths.longest:,}, {lengths.total:,} in all."
        ),
    ]
    if preview.windows and preview.windows > preview.rows:
        windows = f"{preview.windows:,} windows of at most {preview.window} tokens"
        lead.append(Paragraph(f"Long documents are cut: {windows}."))
    lead += [
        Paragraph(f"Also in the probe {name}: {count(shared, 'row')}.", tone="unsure" if shared else "flat")
        for name, shared in preview.overlap.items()
    ]
    lead += [Paragraph(note, tone="unsure") for note in preview.notes]

    body: list[Content] = []
    for fate, rows in ("Skipped", preview.skipped), ("Truncated", preview.truncated):
        if rows:
            body.append(Paragraph(f"{fate}: {count(len(rows), 'row')}", style="headline", tone="unsure"))
        for row in rows:
            where = "" if row.file == preview.file else f"{row.file}, "
            body.append(Paragraph(f"  {where}line {row.line}: {row.reason}"))
    for example in fair_share(preview.examples, _EXAMPLES):
        where = f"{example.file}, line" if example.file else "Line"
        body += [Heading(f"{where} {example.line}"), _marked(example)]
        if example.rejected is not None:
            body.append(Text("Rejected: ", "dim") + _shortened(example.rejected))
    key = (
        f"Tokens between {_OPEN} and {_CLOSE} carry loss. --json gives more examples."
        if preview.max_length
        else "Add --model to see its template, its tokens and which of them carry loss."
    )
    return Report(f"{preview.file}: {preview.detected}", lead, [body, table_key(f"\n{key}")])


def _marked(example: Example) -> Text:
    text, position = Text(), 0
    for start, end in example.trained_spans or []:
        text += _shortened(example.text[position:start])
        text += Text.assemble(_OPEN, _shortened(example.text[start:end]), _CLOSE, style="green")
        position = end
    return text + _shortened(example.text[position:])


def _shortened(text: str) -> Text:
    if len(text) <= _MOST_CHARACTERS:
        return literal(text)
    half = _MOST_CHARACTERS // 2
    gap = Text(f" ... {len(text) - 2 * half:,} more characters ... ", "dim")
    return literal(text[:half]) + gap + literal(text[-half:])
