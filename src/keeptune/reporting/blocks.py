"""The blocks that a report is made of. A job lists them once, for both the page and the terminal.

Text is plain, and each renderer escapes it. What keeptune writes is ASCII wherever the terminal shows it, so
that it survives a log file in any encoding; the page typesets arrows and minus signs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from markupsafe import Markup
from rich.text import Text

from keeptune.reporting.formats import Tone, printable

if TYPE_CHECKING:
    from keeptune.reporting.charts import Drawing

Medium = Literal["page", "terminal"]


@dataclass(frozen=True)
class Heading:
    text: str
    count: int | None = None  # shown on the page only


@dataclass(frozen=True)
class Paragraph:
    text: str
    label: str = ""  # set beside it in the terminal
    style: Literal["intro", "notes", "finding", "headline", "quote", "command"] = "intro"
    tone: Tone = "flat"  # in the terminal, of the `figure`, or else of the whole text
    figure: str = ""  # in bold, before the text

    def __bool__(self) -> bool:
        return bool(self.text)


@dataclass(frozen=True)
class Notice:
    """A box on the page, and labelled lines in the terminal."""

    title: str
    text: str = ""
    items: Sequence[str] = ()
    tone: Tone = "flat"
    label: str = ""  # for the terminal, where the title will not do
    css: str = ""

    def __bool__(self) -> bool:
        return bool(self.text or self.items)


@dataclass(frozen=True)
class Pairs:
    """Labels and their values."""

    rows: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Column:
    heading: str
    short: str | None = None  # the heading in the terminal
    note: str = ""  # small print under the heading, on the page
    group: str = ""  # a heading over neighbouring columns, on the page
    apart: bool = False  # a rule on its left
    left: bool = False  # in the terminal: words, not figures
    only: Medium | None = None
    when: bool = True  # if false, the column is left out


@dataclass(frozen=True)
class Cell:
    text: str = ""
    tone: Tone | None = None
    # On the page:
    strong: bool = False
    aside: str = ""  # muted, after the text
    note: str = ""  # small print under the text
    tags: Sequence[str] = ()
    link: str = ""
    # In the terminal, where 80 columns leave less room:
    short: str | None = None  # in place of the text
    dim: str = ""  # after the text, or under it if it begins with a line break


@dataclass(frozen=True)
class Row:
    """The first cell names the row. A "group" has no other, and heads the rows below it."""

    cells: Sequence[str | Cell]
    tone: Tone = "flat"
    style: Literal["", "chosen", "control", "group"] = ""
    number: int | None = None  # before the name, on the page
    marks: str = ""  # before the name, in the terminal


@dataclass(frozen=True)
class Table:
    columns: Sequence[str | Column]
    rows: Sequence[Row | Sequence[str | Cell]]
    id: str = ""

    def __bool__(self) -> bool:
        return bool(self.rows)

    def shown(self, medium: Medium) -> tuple[list[Column], list[tuple[Row, list[Cell]]]]:
        """The columns of that medium, and each row with its cells under them."""
        columns = [one if isinstance(one, Column) else Column(one) for one in self.columns]
        kept = [column.when and column.only in (None, medium) for column in columns]
        rows = [row if isinstance(row, Row) else Row(row) for row in self.rows]
        return list(compress(columns, kept)), [
            (row, [one if isinstance(one, Cell) else Cell(one) for one in compress(row.cells, kept)])
            for row in rows
        ]


@dataclass(frozen=True)
class Said:
    label: str
    text: str
    tone: Tone = "flat"


@dataclass(frozen=True)
class Quote:
    """A prompt with its answers, side by side or `stacked`."""

    source: str
    prompt: str
    answers: Sequence[Said] = ()
    aside: str = ""
    stacked: bool = False


@dataclass(frozen=True)
class Figure:
    """Page only."""

    chart: "Drawing"
    captioned: bool = True


@dataclass(frozen=True)
class Patch:
    text: str
    shade: float  # from 0 to 1
    outlined: bool = False


@dataclass(frozen=True)
class HeatMap:
    """Page only."""

    title: str
    caption: str
    across: str  # what the columns are
    columns: Sequence[int]
    rows: Sequence[tuple[int, str, Sequence[Patch | None]]]  # each one's number, name and patches
    titled: bool = True


@dataclass(frozen=True)
class Custom:
    """Page only: a call of a macro in the report's own template."""

    macro: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Details:
    """Folded on the page, and left out of the terminal."""

    summary: str
    content: "Content"


@dataclass(frozen=True)
class Box:
    """Blocks that the page lays out together, by a class of its style sheet."""

    css: str
    content: "Content"
    id: str = ""


@dataclass(frozen=True)
class Section:
    """The terminal shows its content only. With no content, it is left out."""

    title: str
    content: "Content"
    intro: str = ""
    id: str = ""


@dataclass(frozen=True)
class _Only:
    medium: Medium
    content: "Content"


# A `Text` is already styled, for the terminal only.
Block: TypeAlias = (
    Heading | Paragraph | Notice | Pairs | Table | Quote | Figure | HeatMap | Custom | Text
) | (Details | Box | Section)
# A function is called only if its medium is rendered, so that the terminal draws no charts.
Content: TypeAlias = "Block | _Only | Sequence[Content] | Callable[[], Content] | None"


def on_page(*content: Content) -> Content:
    return _Only("page", content)


def in_terminal(*content: Content) -> Content:
    return _Only("terminal", content)


def flatten(content: Content, medium: Medium) -> Iterator[Block]:
    """The blocks for that medium, without the empty ones."""
    if isinstance(content, _Only):
        yield from flatten(content.content if content.medium == medium else None, medium)
    elif isinstance(content, Sequence):
        for part in content:
            yield from flatten(part, medium)
    elif callable(content):
        yield from flatten(content(), medium)
    elif isinstance(content, Section | Box | Details):
        if not (isinstance(content, Details) and medium == "terminal") and (
            blocks := list(flatten(content.content, medium))
        ):
            yield replace(content, content=blocks)
    elif content:
        yield content


def marked(html: str, *values: object) -> Markup:
    """Text with markup, for the page only. The values that fill its braces stay text."""
    return Markup(html).format(*(printable(str(value).replace("\r\n", "\n")) for value in values))


def table_key(*sentences: str) -> Content:
    """What the terminal says under a table, in place of the page's introductions and glossary."""
    return in_terminal(Paragraph(" ".join(filter(None, sentences)), style="notes"))


def folded(blocks: Sequence[Content], shown: int, total: int = 0) -> Content:
    """The first `shown`, and the rest folded. `total` is their number, if `blocks` has only some."""
    more = f"{len(blocks) - shown} more" + f", of {total - shown:,}" * (total > len(blocks))
    return [blocks[:shown], Details(more, blocks[shown:])]


def chart_section(chart: "Drawing") -> Section:
    return Section(chart.title, Figure(chart, captioned=False), chart.caption, chart.name)


def settings_section(title: str, rows: Sequence[tuple[str, str]]) -> Content:
    return on_page(Section(title, Pairs(rows), id="settings"))
