from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from keeptune.cli import options, output

if TYPE_CHECKING:
    from keeptune.runs.inspection import InspectResult


def inspect(
    before: options.Base,
    after: options.Tuned,
    data: Annotated[
        str | None, options.held_out("--data", "Held-out rows of the domain. Default: built-in prose.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write the figures and plots here.")] = None,
    probe_tokens: options.ProbeTokens = None,
    max_length: options.MaxLength = None,
    system: options.System = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Show, layer by layer, how TUNED differs from BASE and where it stores what it learned."""
    result = output.call("inspect", locals())
    show_inspection(result, json, {"Report": out / "report.html"} if out else {})


def show_inspection(result: "InspectResult", as_json: bool, paths: dict[str, Path]) -> None:
    from keeptune.reporting.inspection import inspection_summary

    output.show_or_dump(result, inspection_summary, as_json, paths)
