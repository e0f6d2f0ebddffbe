"""What the commands share: calling a job with their flags, printing its result, and the exit code."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from keeptune import processes
from keeptune.errors import RunError
from keeptune.setup.flags import column_map, weighted

if TYPE_CHECKING:
    from keeptune.reporting.report import Report
    from keeptune.runs.records import Result

OVER_BUDGET = 1
_NEGATABLE = {"early_stopping"}  # False is the flag's --no- form; for any other switch, it is its absence


def run(job: str, flags: dict[str, Any], paths: dict[str, Path]) -> Any:
    """Call a job such as "facts.run", and print its result by the `build_report` in its folder."""
    result = call(job, flags)
    build_report = import_module(f"keeptune.jobs.{job.partition('.')[0]}.report").build_report
    show(result, build_report, flags["json"], paths)
    return result


def call(job: str, flags: dict[str, Any]) -> Any:
    """Whatever a library prints meanwhile goes to standard error, so that it cannot mix with the result."""
    given = arguments(flags)
    try:
        with redirect_stdout(sys.stderr), processes.together():
            return function(job)(**given)
    except KeyboardInterrupt:
        raise RunError(
            "Interrupted. The same command resumes from the last checkpoint, if there is one."
        ) from None


def function(job: str) -> Callable[..., Any]:
    """The public function of that name. Only now is its module imported, so that --help stays quick."""
    return attrgetter(job)(import_module("keeptune"))


def arguments(flags: dict[str, Any]) -> dict[str, Any]:
    """A command's flags as its function's arguments. One that was not given must not override the config."""
    given = {
        key: value
        for key, value in flags.items()
        if (value is not False or key in _NEGATABLE) and value != [] and key != "json"
    }
    if "column" in given:
        given["columns"] = column_map(given.pop("column"))
    weights, name = given.pop("weight", None) or [], "data" if "data" in flags else "file"
    if "weight" in flags and (weights or flags[name]):
        given[name] = weighted(flags[name] or [], weights)
    if given.get("encoding"):
        given["encoding"] = ",".join(given["encoding"])
    if given.pop("no_text", False):
        given["text"] = False
    return given


def show(result: Any, build_report: Callable[[Any], "Report"], as_json: bool, paths: dict[str, Path]) -> None:
    if as_json:
        print(result.model_dump_json(indent=2, ensure_ascii=True))
        return
    from rich.console import Console

    from keeptune.progress import literal
    from keeptune.reporting.formats import printable

    report, console = build_report(result), Console(highlight=False)
    console.print()
    console.print(report)
    for label, path in (paths | report.paths).items():
        console.print(literal(f"{label:<9}{path}"), soft_wrap=True)
    if report.postscript:
        print(f"\n{printable(report.postscript)}")


def end_run(result: "Result", as_json: bool, out: Path | None, **paths: Path) -> None:
    """Print the result of `tune`, `check` or `repair`, and exit with 1 if it is over its budget."""
    from keeptune.reporting.privacy import where_quoted
    from keeptune.reporting.run import summary
    from keeptune.runs.folder import RunFolder

    if out:
        show(result, summary, as_json, paths | {"Report": out / "report.html"})
        say_privacy(where_quoted(RunFolder(out)), aside=as_json)
    else:  # with no page to read them in, the answers to --prompts are printed
        show(result, partial(summary, answers=True), as_json, paths)
    if result.budget and not result.budget.passed:
        raise typer.Exit(OVER_BUDGET)


def say_privacy(sentence: str, *, aside: bool) -> None:
    """With `aside` it goes to standard error, because a program reads standard output."""
    if not processes.launched_index():
        print(f"{'Private':<9}{sentence}", file=sys.stderr if aside else sys.stdout)
