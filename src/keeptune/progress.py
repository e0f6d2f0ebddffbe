"""Notes, warnings and progress bars. All go to standard error, so `--json` output stays clean."""

import html
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from keeptune.processes import launched_index

_console = Console(stderr=True, highlight=False, soft_wrap=True)
# The processes of a run would all print the same, so only the first does. Any may print an error.
_first = Console(stderr=True, highlight=False, soft_wrap=True, quiet=bool(launched_index()))
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LOG_LINES = 20
_SECONDS_BETWEEN_REDRAWS = 0.2  # in a notebook, whose server limits the rate of messages


def literal(text: str, style: str = "") -> Text:
    """Text that neither rich nor the terminal interprets, whatever a user's file put in it."""
    return Text(_CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text), style=style)


def note(message: str) -> None:
    _first.print(literal(message))


def warn(message: str) -> None:
    _first.print(literal(f"Warning: {message}", "yellow"))


class Warnings(list[str]):
    """Printed as they arise, and kept for the result."""

    def add(self, message: str) -> None:
        warn(message)
        self.append(message)


def fail(message: str) -> None:
    where = f" in process {launched_index()}" if launched_index() else ""
    _console.print(literal(f"Error{where}: {message}", "red"))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    if seconds < 90 * 60:
        return f"{round(seconds / 60)} min"
    return f"{seconds / 3600:.1f} h"


@contextmanager
def bar(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar. In a log, the bar is an occasional line."""
    if _first.is_terminal and not _first.quiet:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        remaining = TimeRemainingColumn()
        with Progress(*columns, remaining, console=_first, transient=True, redirect_stdout=False) as live:
            task = live.add_task(literal(label).plain, total=total, completed=done)
            yield lambda amount: live.advance(task, amount)
        return

    if _first.is_jupyter and not _first.quiet:
        with _notebook_bar(total, done, label) as draw:
            yield _paced(label, total, done, _SECONDS_BETWEEN_REDRAWS, draw)
        return
    yield _paced(label, total, done, _SECONDS_BETWEEN_LOG_LINES, lambda _, line: note(line))


@contextmanager
def _notebook_bar(total: int | None, done: int, label: str) -> Iterator[Callable[[int, str], None]]:
    """Plain HTML. Rich's own bar needs ipywidgets, and a viewer that has them too."""
    from IPython.display import display

    def drawn(count: int, line: str) -> dict[str, str]:
        filled = f' value="{count}" max="{total}"' if total else ""
        return {"text/html": f"<progress{filled}></progress> {html.escape(line)}", "text/plain": line}

    handle = display(drawn(done, label), raw=True, display_id=True)
    try:
        yield lambda count, line: handle.update(drawn(count, line), raw=True)
    finally:
        handle.update({"text/html": "", "text/plain": ""}, raw=True)


def _paced(
    label: str, total: int | None, done: int, seconds: float, show: Callable[[int, str], None]
) -> Callable[[int], None]:
    """A function that advances a count, and shows it with the time left, at most so often."""
    printed = time.monotonic()
    count = done
    first: tuple[float, int] | None = None  # the pace is measured from here, after the set-up

    def advance(amount: int) -> None:
        nonlocal count, printed, first
        count += amount
        now = time.monotonic()
        first = first or (now, count)
        if now - printed < seconds:
            return
        printed = now
        line = f"{label}: {count:,}" + ("" if total is None else f" of {total:,}")
        if total is not None and count > first[1]:
            line += f", about {duration((now - first[0]) * (total - count) / (count - first[1]))} left"
        show(count, line)

    return advance
