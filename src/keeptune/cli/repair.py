from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import keeptune
from keeptune.cli import options, output, training


def repair(
    base: Annotated[str, Argument(help="The model before: a hub id or a folder.")],
    tuned: Annotated[str, Argument(help="The model or adapter that forgot, made by any tool.")],
    data: Annotated[str, Argument(help="What it was tuned on, or rows like it.")],
    out: Annotated[Path, Option(metavar="DIR", help="The run folder: repaired model, scores and report.")],
    budget: options.Budget = None,
    anchor_data: training.AnchorData = None,
    lora: training.Lora = None,
    steps: training.Steps = None,
    batch_size: training.BatchSize = None,
    lr: training.Rate = None,
    seed: training.Seed = None,
    checkpoint_every: training.CheckpointEvery = None,
    eval_learn: options.EvalLearn = None,
    eval_keep: options.EvalKeep = None,
    probe_tokens: options.ProbeTokens = None,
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
    """Bring TUNED, which forgot, within a --budget of BASE, and keep what it learned."""
    with output.running():
        result = keeptune.repair(
            base,
            tuned,
            data,
            out,
            budget=budget,
            anchor_data=anchor_data,
            lora=lora,
            steps=steps,
            batch_size=batch_size,
            max_length=max_length,
            lr=lr,
            seed=seed,
            checkpoint_every=checkpoint_every,
            eval_learn=eval_learn or None,
            eval_keep=eval_keep,
            probe_tokens=probe_tokens,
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
