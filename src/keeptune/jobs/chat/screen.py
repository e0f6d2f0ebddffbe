"""The terminal's side of a chat: reading prompts, and showing answers as they are written."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Table

from keeptune import progress
from keeptune.reporting.terminal import safe_text

NEW, _EXIT, _QUOTES = "/new", "/exit", '"""'

# It is given a model's index and that model's whole answer so far.
Show = Callable[[int, str], None]


def typed_prompts() -> Iterator[str]:
    """One a line, or several lines between triple quotes, until the input ends."""
    terminal = sys.stdin.isatty()
    if terminal:
        with suppress(ImportError):  # Windows has none
            import readline  # noqa: F401 (importing it gives `input` its editing keys and history)
        progress.note(f"{NEW} starts again, {_EXIT} or Ctrl-D leaves, and {_QUOTES} encloses several lines.")
    while True:
        text = ""
        try:
            text = input("\n> " if terminal else "").strip()
            while text.startswith(_QUOTES) and not text[len(_QUOTES) :].endswith(_QUOTES):
                text += "\n" + input("  " if terminal else "").rstrip()
        except EOFError:
            if not text:
                return
        except KeyboardInterrupt:
            return
        if text == _EXIT:
            return
        if text.startswith(_QUOTES):
            text = text.removeprefix(_QUOTES).removesuffix(_QUOTES).strip()
        if text:
            yield text


@contextmanager
def streaming() -> Iterator[Show]:
    printed = 0

    def show(_: int, answer: str) -> None:
        nonlocal printed
        print(safe_text(answer[printed:]).plain, end="", flush=True)
        printed = max(printed, len(answer))

    try:
        yield show
    finally:
        print(flush=True)


@contextmanager
def side_by_side(labels: Sequence[str]) -> Iterator[Show]:
    """Where the output is no terminal, the columns are printed once they are whole."""
    console, answers = Console(highlight=False), [""] * len(labels)

    def columns(texts: Sequence[str]) -> Table:
        table = Table(box=None, pad_edge=False, header_style="dim", expand=True)
        for label in labels:
            table.add_column(label, overflow="fold", ratio=1)
        table.add_row(*map(safe_text, texts))
        return table

    def newest() -> RenderableType:
        # A terminal cannot redraw what has scrolled away, so only the end of each answer is shown meanwhile.
        width, height = max(1, console.width // len(labels) - 2), max(1, console.height - 3)
        ends = (safe_text(answer).wrap(console, width, overflow="fold")[-height:] for answer in answers)
        return columns(["\n".join(line.plain.rstrip() for line in lines) for lines in ends])

    live = Live(console=console, get_renderable=newest, transient=True, refresh_per_second=8)
    try:
        with live if console.is_terminal else nullcontext():
            yield answers.__setitem__
    finally:
        console.print(columns(answers))
