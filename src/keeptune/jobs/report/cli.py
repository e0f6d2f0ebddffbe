from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keeptune.setup import flags, output


def report(
    run: Annotated[Path, Argument(metavar="DIR", help="The --out folder of an earlier command.")],
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Write the page here, not in DIR.")] = None,
    no_text: flags.NoText = False,
    json: flags.Json = False,
) -> None:
    """Show a stored result again and rebuild its page, with no model."""
    result = output.call("report", locals())
    from keeptune.jobs.report.run import report_of

    output.show(result, report_of, json, {"Report": out or run / "report.html"})
