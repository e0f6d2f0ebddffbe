from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from keeptune.setup import flags, output

if TYPE_CHECKING:
    from keeptune.jobs.cache.run import CacheUse
    from keeptune.reporting.report import Report


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete what can be computed again.")] = False,
    forget_rows: Annotated[
        bool,
        Option("--forget-rows", help="Delete that, and the rows kept for later stages."),
    ] = False,
    json: flags.Json = False,
) -> None:
    """Show where the cache is and how large, or clear it."""
    output.show(output.call("cache", locals()), _report, json, {})


def _report(use: "CacheUse") -> "Report":
    from rich.filesize import decimal

    from keeptune.reporting.blocks import Pairs
    from keeptune.reporting.report import Report

    rows = [
        ("Cached", f"{decimal(use.size)}, of at most {decimal(use.limit)} (KEEPTUNE_CACHE_GB)"),
        ("Kept", f"{decimal(use.kept_size)} of rows and paths for later stages, which --clear spares"),
    ]
    return Report("", body=Pairs(rows), paths={"Folder": Path(use.folder)})
