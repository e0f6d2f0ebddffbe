from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import keeptune
from keeptune.jobs.examples.cli import show_examples
from keeptune.jobs.facts.cli import show_facts
from keeptune.jobs.inspect.cli import show_inspection
from keeptune.jobs.study.cli import show_study
from keeptune.jobs.sweep.cli import show_sweep
from keeptune.jobs.tasks.cli import show_tasks
from keeptune.setup import flags, output

# By command. Any other result is a run's.
_SHOW: dict[str, Callable[[Any, bool, dict[str, Path]], None]] = {
    "sweep": show_sweep,
    "inspect": show_inspection,
    "study": show_study,
    "facts run": show_facts,
    "facts periods": show_facts,
    "examples rank": show_examples,
    "examples alternate": show_examples,
    "tasks add": show_tasks,
    "tasks run": show_tasks,
}


def report(
    run: Annotated[Path, Argument(metavar="DIR", help="The --out folder of an earlier command.")],
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Write the page here, not in DIR.")] = None,
    no_text: flags.NoText = False,
    json: flags.Json = False,
) -> None:
    """Show a stored result again and rebuild its page, with no model."""
    with output.running():
        result = keeptune.report(run, out=out, text=not no_text)
    show = _SHOW.get(result.command, output.show_result)
    show(result, json, {"Report": out or run / "report.html"})
