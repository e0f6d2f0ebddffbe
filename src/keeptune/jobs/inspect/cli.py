from pathlib import Path
from typing import Annotated

from typer import Option

from keeptune.setup import flags, output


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
    output.run("inspect", locals(), {"Report": out / "report.html"} if out else {})
