"""The command line. A command parses, calls a job and prints; it imports the job only when it runs."""

import io
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

import keeptune
from keeptune import processes
from keeptune.errors import KeeptuneError, RunError, full_disk
from keeptune.jobs.cache import cli as cache
from keeptune.jobs.chat import cli as chat
from keeptune.jobs.check import cli as check
from keeptune.jobs.data import cli as data
from keeptune.jobs.examples import cli as examples
from keeptune.jobs.export import cli as export
from keeptune.jobs.facts import cli as facts
from keeptune.jobs.inspect import cli as inspect
from keeptune.jobs.push import cli as push
from keeptune.jobs.report import cli as report
from keeptune.jobs.study import cli as study
from keeptune.jobs.sweep import cli as sweep
from keeptune.jobs.tasks import cli as tasks
from keeptune.jobs.tune import cli as tune

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (
    tune.tune,
    check.check,
    chat.chat,
    export.export,
    push.push,
    tune.repair,
    sweep.sweep,
    study.study,
    inspect.inspect,
    data.data,
    report.report,
    cache.cache,
    tune.demo,
):
    app.command()(_command)
app.add_typer(facts.app, name="facts")
app.add_typer(tasks.app, name="tasks")
app.add_typer(examples.app, name="examples")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"keeptune {keeptune.__version__}")
        raise typer.Exit


@app.callback()
def _keeptune(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Fine-tune a model without letting it forget, and see what any fine-tune forgot.

    Exit codes: 0 done, 1 over budget or worse when served, 2 bad input or usage, 3 failed or interrupted.
    """


def main() -> None:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a user's text must not crash a narrow encoding
    if processes.launched_index():
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115 (for good: the first process prints the result)
    # oneDNN would keep 1,024 kernels of about 2 MB. A pass needs under 20, and the next has other shapes.
    for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(name, "32")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="keeptune")
    except Exception as error:
        from keeptune.progress import fail

        if isinstance(ours := full_disk(error) or error, KeeptuneError):
            fail(str(ours))
            sys.exit(ours.exit_code)
        # A bug of ours. Python would exit with 1, which a CI job reads as "over budget".
        sys.excepthook(*sys.exc_info())
        sys.exit(RunError.exit_code)
