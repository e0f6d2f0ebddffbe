from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import keeptune
from keeptune.cli import options, output
from keeptune.cli.sweep import show_sweep


def report(
    run: Annotated[Path, Argument(metavar="DIR", help="The folder of a finished run, or of a sweep.")],
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Write the page here, not in DIR.")] = None,
    no_text: options.NoText = False,
    json: options.Json = False,
) -> None:
    """Show a finished run or a sweep again and rebuild its page, with no model."""
    with output.running():
        result = keeptune.report(run, out=out, text=not no_text)
    paths = {"Report": out or run / "report.html"}
    if result.command == "sweep":
        show_sweep(result, json, paths)
    else:
        output.show_result(result, json, paths)
