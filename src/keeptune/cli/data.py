from typing import Annotated

from typer import Argument, Option

import keeptune
from keeptune.cli import options, output


def data(
    file: Annotated[str, Argument(help="A file, a folder or a hub data set.")],
    model: Annotated[str | None, Option(help="Show its tokens, and which carry loss.")] = None,
    eval_learn: options.EvalLearn = None,
    eval_keep: options.EvalKeep = None,
    max_length: options.MaxLength = None,
    system: options.System = None,
    column: options.Column = None,
    group_by: options.GroupBy = None,
    encoding: options.Encoding = None,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Preview what would be trained on, and list each row that is skipped or cut."""
    from keeptune.reporting.preview import preview_summary

    with output.running():
        preview = keeptune.data(
            file,
            model=model,
            max_length=max_length,
            eval_learn=eval_learn or None,
            eval_keep=eval_keep,
            system=system,
            columns=options.column_map(column),
            group_by=group_by,
            encoding=encoding,
            trust_remote_code=trust_remote_code or None,
            config=config,
        )
    if json:
        print(preview.model_dump_json(indent=2, ensure_ascii=True))
    else:
        output.show(preview_summary(preview), {})
