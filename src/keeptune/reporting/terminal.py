"""A report's blocks in the terminal, laid out for 80 columns."""

from collections.abc import Iterator
from dataclasses import dataclass

import rich.table
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.text import Text

from keeptune.progress import literal
from keeptune.reporting.blocks import (
    Block,
    Box,
    Cell,
    Content,
    Heading,
    Notice,
    Pairs,
    Paragraph,
    Quote,
    Row,
    Section,
    Table,
    flatten,
)
from keeptune.reporting.formats import printable

_COLOURS = {"good": "green", "bad": "red", "unsure": "yellow", "flat": ""}
_GAP = 2  # between columns
_LEAST_NAME_WIDTH = 16


def safe_text(text: str, style: str = "") -> Text:
    return literal(printable(text), style.strip())


def render(content: Content) -> Group:
    """Blocks are a blank line apart, except after a heading and before a plain paragraph or a quotation.

    Neighbouring labelled lines are aligned, and a label is set once over the lines that share it.
    """
    parts: list[RenderableType] = []
    grid, last_label, headed = None, "", True
    for block in _blocks(content):
        lines = _labelled(block)
        if not (headed or _follows_at_once(block, lines) or (lines and grid is not None)):
            parts.append(Text())
        headed = isinstance(block, Heading)
        if not lines:
            grid, last_label = None, ""
            parts.append(_renderable(block))
            continue
        if grid is None:
            parts.append(grid := rich.table.Table.grid(padding=(0, _GAP)))
            grid.add_column(overflow="fold")
            grid.add_column(overflow="fold")
        for label, sentence in lines:
            grid.add_row(Text() if label.plain == last_label else label, sentence)
            last_label = label.plain
    return Group(*parts)


def _blocks(content: Content) -> Iterator[Block]:
    for block in flatten(content, "terminal"):
        if isinstance(block, Section | Box):
            yield from _blocks(block.content)
        elif isinstance(block, Heading | Paragraph | Notice | Pairs | Table | Quote | Text):
            yield block


def _follows_at_once(block: Block, lines: list[tuple[Text, Text]]) -> bool:
    if isinstance(block, Paragraph):
        return block.style == "quote" if lines else block.style != "headline"
    return isinstance(block, Text)


def _labelled(block: Block) -> list[tuple[Text, Text]]:
    match block:
        case Paragraph(label=label, style="quote"):
            return [(safe_text(f"  {label}", "dim"), safe_text(block.text))]
        case Paragraph(label=label) if label:
            return [(safe_text(label, "bold"), _sentence(block))]
        case Notice():
            label_text = safe_text(block.label or block.title, f"bold {_COLOURS[block.tone]}")
            return [(label_text, safe_text(text)) for text in (block.text, *block.items) if text]
        case Pairs():
            return [(safe_text(label, "bold"), safe_text(value)) for label, value in block.rows]
    return []


def _sentence(paragraph: Paragraph) -> Text:
    colour = _COLOURS[paragraph.tone]
    if paragraph.figure:
        return Text.assemble(safe_text(paragraph.figure, f"bold {colour}"), " ", safe_text(paragraph.text))
    weight = "dim" if paragraph.style == "notes" and not paragraph.label else ""
    return safe_text(paragraph.text, f"{'bold' if paragraph.style == 'headline' else weight} {colour}")


def _renderable(block: Block) -> RenderableType:
    match block:
        case Heading():
            return safe_text(block.text, "bold")
        case Paragraph():
            return _sentence(block)
        case Table():
            return _FittedTable(block)
        case Quote():
            answers = rich.table.Table(box=None, pad_edge=False, header_style="dim", expand=True)
            for said in block.answers:
                answers.add_column(safe_text(said.label), overflow="fold", ratio=1)
            answers.add_row(*(safe_text(said.text.strip()) for said in block.answers))
            return Group(safe_text(block.prompt, "bold"), answers)
    assert isinstance(block, Text)
    return block


@dataclass(frozen=True)
class _FittedTable:
    """Names fold into the width that the figures leave. Figures fold only in a narrow terminal."""

    table: Table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns, rows = self.table.shown("terminal")
        headings = [safe_text(one.heading if one.short is None else one.short) for one in columns]
        lines = [[_cell(cell, row, place) for place, cell in enumerate(cells)] for row, cells in rows]
        widths = [
            max(console.measure(line[place]).maximum for line in [headings, *lines] if place < len(line))
            for place in range(len(columns))
        ]
        marks = max(len(row.marks) for row, _ in rows)
        room = options.max_width - sum(width + _GAP for width in [marks, *widths[1:]] if width)

        table = rich.table.Table(box=None, pad_edge=False, header_style="dim")
        if marks:
            table.add_column(justify="right", no_wrap=True)
        table.add_column(headings[0], overflow="fold", max_width=max(room, _LEAST_NAME_WIDTH))
        for column, heading in zip(columns[1:], headings[1:], strict=True):
            table.add_column(heading, justify="left" if column.left else "right", overflow="fold")
        for (row, _), line in zip(rows, lines, strict=True):
            bold = row.style in ("chosen", "group")
            table.add_row(*[Text(row.marks)] * bool(marks), *line, style="bold" if bold else "")
        yield table


def _cell(cell: Cell, row: Row, place: int) -> Text:
    colour = _COLOURS[cell.tone or (row.tone if place else "flat")]
    text = cell.text if cell.short is None else cell.short
    return Text.assemble(safe_text(text, colour), safe_text(cell.dim, "dim"))
