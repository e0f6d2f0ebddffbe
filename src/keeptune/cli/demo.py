from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Option

import keeptune
from keeptune.cli import options, output


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the two runs go.")] = Path("runs/demo"),
    json: options.Json = False,
) -> None:
    """Teach a small chat model a job twice, plain and protected, and compare their answers."""
    from keeptune.reporting.terminal import side_by_side

    with output.running():
        results = keeptune.demo(out)
    if json:
        print(dumps({name: result.model_dump(mode="json") for name, result in results.items()}, indent=2))
    else:
        output.show(side_by_side(results), {"Report": out / "report.html"})
