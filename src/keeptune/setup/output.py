"""Printing results on standard output, and ending as they say."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import keeptune
from keeptune import processes
from keeptune.errors import RunError
from keeptune.setup.flags import column_map, weighted

if TYPE_CHECKING:
    from rich.console import RenderableType

    from keeptune.runs.records import Result

OVER_BUDGET = 1


@contextmanager
def running() -> Iterator[None]:
    """Around a job: whatever a library prints must not mix with the result."""
    try:
        with redirect_stdout(sys.stderr), processes.together():
            yield
    except KeyboardInterrupt:
        raise RunError(
            "Interrupted. The same command goes on from the last checkpoint, if there is one."
        ) from None


def call(job: str, flags: dict[str, Any]) -> Any:
    """Run a function whose arguments are a command's flags. One not given must not override the config."""
    given = {
        key: value for key, value in flags.items() if value is not False and value != [] and key != "json"
    }
    if "column" in given:
        given["columns"] = column_map(given.pop("column"))
    if "weight" in flags:
        name = "data" if "data" in given else "file"
        given[name] = weighted(given[name], given.pop("weight", None) or [])
    if given.get("encoding"):
        given["encoding"] = ",".join(given["encoding"])
    if given.pop("no_text", False):
        given["text"] = False
    with running():
        return attrgetter(job)(keeptune)(**given)


def show(body: "RenderableType", paths: dict[str, Path]) -> None:
    from rich.console import Console

    from keeptune.progress import literal

    console = Console(highlight=False)
    console.print()
    console.print(body)
    for label, path in paths.items():
        console.print(literal(f"{label:<9}{path}"), soft_wrap=True)


def show_or_dump(
    result: Any, summary: Callable[[Any], "RenderableType"], as_json: bool, paths: dict[str, Path]
) -> None:
    if as_json:
        print(result.model_dump_json(indent=2, ensure_ascii=True))
    else:
        show(summary(result), paths)


def show_result(result: "Result", as_json: bool, paths: dict[str, Path]) -> None:
    from keeptune.reporting.terminal import summary

    # With no page to read them in, the answers to --prompts are printed.
    show_or_dump(result, partial(summary, answers=not paths), as_json, paths)


def show_privacy(run: Path, as_json: bool) -> None:
    from keeptune.reporting.privacy import where_quoted
    from keeptune.runs.folder import RunFolder

    last_line(where_quoted(RunFolder(run)), as_json)


def last_line(privacy: str, aside: bool) -> None:
    """`aside` is for where a program reads standard output."""
    if not processes.launched_index():
        print(f"{'Private':<9}{privacy}", file=sys.stderr if aside else sys.stdout)


def exit_if_over_budget(result: "Result") -> None:
    if result.budget and not result.budget.passed:
        raise typer.Exit(OVER_BUDGET)
