from typing import TYPE_CHECKING, Annotated

from typer import Option

from keeptune.setup import flags, output

if TYPE_CHECKING:
    from rich.console import RenderableType

    from keeptune.jobs.cache.run import CacheUse


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete what can be computed again.")] = False,
    forget_rows: Annotated[
        bool,
        Option("--forget-rows", help="Delete the rows kept for later stages, which then need the data."),
    ] = False,
    json: flags.Json = False,
) -> None:
    """Show where the cache is and how large, or clear it."""
    output.show_or_dump(output.call("cache", locals()), _summary, json, {})


def _summary(use: "CacheUse") -> "RenderableType":
    from rich.filesize import decimal

    from keeptune.progress import literal

    return literal(
        f"Folder   {use.folder}\n"
        f"Cached   {decimal(use.size)}, of at most {decimal(use.limit)} (KEEPTUNE_CACHE_GB)\n"
        f"Kept     {decimal(use.kept_size)} of rows and paths for later stages, which --clear spares"
    )
