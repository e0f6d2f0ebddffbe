"""The preview of a data file, for the terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from keeptune.jobs.data.records import Example, Preview, fair_share
from keeptune.progress import literal
from keeptune.reporting.formats import count

_EXAMPLES = 3
_MOST_CHARACTERS = 1200
# Colour does not survive a pipe, so signs mark the loss too.
_OPEN, _CLOSE = "[[", "]]"


def preview_summary(preview: Preview) -> RenderableType:
    lengths, repeat = preview.lengths, "repeats" if preview.duplicates == 1 else "repeat"
    lines = [
        literal(f"{preview.file}: {preview.detected}", "bold"),
        Text(f"{count(preview.rows, 'usable row')}; {preview.duplicates:,} {repeat} an earlier one."),
        Text(
            f"Length in {lengths.unit}: shortest {lengths.shortest:,}, median {lengths.median:,}, "
            f"longest {lengths.longest:,}, {lengths.total:,} in all."
        ),
    ]
    if preview.windows and preview.windows > preview.rows:
        lines.append(
            Text(
                f"Long documents are cut: {preview.windows:,} windows of at most {preview.max_length} tokens."
            )
        )
    for name, shared in preview.overlap.items():
        lines.append(
            literal(f"Also in the probe {name}: {count(shared, 'row')}.", "yellow" if shared else "")
        )
    lines += [literal(note, "yellow") for note in preview.notes]
    for fate, rows in ("Skipped", preview.skipped), ("Truncated", preview.truncated):
        if rows:
            lines.append(Text(f"\n{fate}: {count(len(rows), 'row')}", "bold yellow"))
        for row in rows:
            where = "" if row.file == preview.file else f"{row.file}, "
            lines.append(literal(f"  {where}line {row.line}: {row.reason}"))
    for example in fair_share(preview.examples, _EXAMPLES):
        where = f"{example.file}, line" if example.file else "Line"
        lines += [Text(), literal(f"{where} {example.line}", "bold"), _marked(example)]
        if example.rejected is not None:
            lines.append(Text("Rejected, and not trained: ", "dim") + _shortened(example.rejected))
    if preview.max_length:
        lines.append(
            Text(f"\nTokens between {_OPEN} and {_CLOSE} carry loss. --json gives more examples.", "dim")
        )
    else:
        lines.append(
            Text("\nAdd --model to see its template, its tokens and which of them carry loss.", "dim")
        )
    return Group(*lines)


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
