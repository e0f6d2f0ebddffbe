from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import keeptune
from keeptune.cli import options, output

_TRAINING = "Training"


def tune(
    model: Annotated[str, Argument(help="A hub id, or the folder of a model, an adapter or a run.")],
    data: Annotated[str, Argument(help="The file, folder or hub data set to learn.")],
    out: Annotated[Path, Option(metavar="DIR", help="The run folder: model, scores and report.")],
    method: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="anchor (the default) or plain. Repeat to stack.", rich_help_panel=_TRAINING
        ),
    ] = None,
    anchor_data: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Your old text, in place of the model's samples.", rich_help_panel=_TRAINING
        ),
    ] = None,
    lora: Annotated[
        int | None,
        Option(
            metavar="RANK", help="0 trains all weights. Default: by free memory.", rich_help_panel=_TRAINING
        ),
    ] = None,
    adapter: Annotated[
        bool,
        Option("--adapter", help="Save the LoRA adapter, not a merged model.", rich_help_panel=_TRAINING),
    ] = False,
    steps: Annotated[
        int | None, Option(metavar="N", help="Optimiser steps.", rich_help_panel=_TRAINING)
    ] = None,
    epochs: Annotated[
        float | None, Option(metavar="N", help="Passes over DATA.", rich_help_panel=_TRAINING)
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Rows a step.", rich_help_panel=_TRAINING)
    ] = None,
    lr: Annotated[
        float | None, Option(metavar="X", help="Peak learning rate.", rich_help_panel=_TRAINING)
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Default: 0.", rich_help_panel=_TRAINING)] = None,
    checkpoint_every: Annotated[
        int | None, Option(metavar="STEPS", help="Default: every five minutes.", rich_help_panel=_TRAINING)
    ] = None,
    eval_learn: options.EvalLearn = None,
    eval_keep: options.EvalKeep = None,
    probe_tokens: options.ProbeTokens = None,
    budget: options.Budget = None,
    strict: options.Strict = False,
    max_length: options.MaxLength = None,
    system: options.System = None,
    column: options.Column = None,
    group_by: options.GroupBy = None,
    encoding: options.Encoding = None,
    no_text: options.NoText = False,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Fine-tune MODEL on DATA without forgetting, and show what was learned and lost."""
    with output.running():
        result = keeptune.tune(
            model,
            data,
            out,
            method=method or None,
            anchor_data=anchor_data,
            lora=lora,
            adapter=adapter or None,
            steps=steps,
            epochs=epochs,
            batch_size=batch_size,
            max_length=max_length,
            lr=lr,
            seed=seed,
            checkpoint_every=checkpoint_every,
            eval_learn=eval_learn or None,
            eval_keep=eval_keep,
            probe_tokens=probe_tokens,
            budget=budget,
            strict=strict or None,
            text=False if no_text else None,
            system=system,
            columns=options.column_map(column),
            group_by=group_by,
            encoding=encoding,
            trust_remote_code=trust_remote_code or None,
            config=config,
        )
    output.show_result(result, json, {"Model": out / "model", "Report": out / "report.html"})
    output.exit_if_over_budget(result)
