from typing import Annotated

from typer import Argument, Option

from keeptune.setup import flags, output


def data(
    file: Annotated[list[str], Argument(metavar="FILE...", help="Files, folders or hub data sets.")],
    model: Annotated[
        str | None, Option(metavar="MODEL", help="Show its tokens, and which carry loss.")
    ] = None,
    eval_learn: flags.EvalLearn = None,
    eval_keep: flags.EvalKeep = None,
    max_length: flags.MaxLength = None,
    chosen_only: flags.ChosenOnly = False,
    system: flags.System = None,
    weight: flags.Weight = None,
    column: flags.Column = None,
    group_by: flags.GroupBy = None,
    encoding: flags.Encoding = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Preview what would be trained on, and list each row that is skipped or cut."""
    output.run("data", locals(), {})
