from typing import Annotated

from typer import Argument, Option

from keeptune.cli import options, output


def data(
    file: Annotated[list[str], Argument(metavar="FILE...", help="Files, folders or hub data sets.")],
    model: Annotated[
        str | None, Option(metavar="MODEL", help="Show its tokens, and which carry loss.")
    ] = None,
    eval_learn: options.EvalLearn = None,
    eval_keep: options.EvalKeep = None,
    max_length: options.MaxLength = None,
    system: options.System = None,
    weight: options.Weight = None,
    column: options.Column = None,
    group_by: options.GroupBy = None,
    encoding: options.Encoding = None,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Preview what would be trained on, and list each row that is skipped or cut."""
    preview = output.call("data", locals())
    from keeptune.reporting.preview import preview_summary

    output.show_or_dump(preview, preview_summary, json, {})
