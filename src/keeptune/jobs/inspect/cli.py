from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from keeptune.setup import flags, output

if TYPE_CHECKING:
    from keeptune.jobs.inspect.records import InspectResult


def inspect(
    before: flags.Base,
    after: flags.Tuned,
    data: Annotated[
        str | None, flags.held_out("--data", "Held-out rows of the domain. Default: built-in prose.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write the figures and plots here.")] = None,
    probe_tokens: flags.ProbeTokens = None,
    max_length: flags.MaxLength = None,
    system: flags.System = None,
    column: flags.Column = None,
    encoding: flags.Encoding = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Show, layer by layer, how TUNED differs from BASE and where it stores what it learned."""
    result = output.call("inspect", locals())
    show_inspection(result, json, {"Report": out / "report.html"} if out else {})


def show_inspection(result: "InspectResult", as_json: bool, paths: dict[str, Path]) -> None:
    from keeptune.jobs.inspect.report import inspection_summary

    output.show_or_dump(result, inspection_summary, as_json, paths)
