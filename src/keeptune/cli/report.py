from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import keeptune
from keeptune.cli import options, output


def report(
    run: Annotated[Path, Argument(metavar="DIR", help="The folder of a finished run.")],
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Write the page here, not in DIR.")] = None,
    no_text: options.NoText = False,
    json: options.Json = False,
) -> None:
    """Show a finished run again and rebuild its page, with no model."""
    with output.running():
        result = keeptune.report(run, out=out, text=not no_text)
    output.show_result(result, json, {"Report": out or run / "report.html"})
