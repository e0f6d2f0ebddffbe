from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keeptune.cli import options, output, training


def repair(
    base: options.Base,
    tuned: options.Tuned,
    data: Annotated[list[str], Argument(metavar="DATA...", help="What it was tuned on, or rows like it.")],
    out: Annotated[Path, Option(metavar="DIR", help="The run folder: repaired model, scores and report.")],
    budget: Annotated[
        str | None,
        options.measuring("2%", "Required: the rise of perplexity that may stay. Exit with 1 on a miss."),
    ] = None,
    anchor_data: training.AnchorData = None,
    lora: training.Lora = None,
    steps: training.Steps = None,
    batch_size: training.BatchSize = None,
    lr: training.Rate = None,
    seed: training.Seed = None,
    checkpoint_every: training.CheckpointEvery = None,
    log: training.Log = None,
    eval_learn: options.EvalLearn = None,
    eval_keep: options.EvalKeep = None,
    probe_tokens: options.ProbeTokens = None,
    strict: options.Strict = False,
    max_length: options.MaxLength = None,
    system: options.System = None,
    weight: options.Weight = None,
    column: options.Column = None,
    group_by: options.GroupBy = None,
    encoding: options.Encoding = None,
    earlier_data: options.EarlierData = None,
    no_text: options.NoText = False,
    keep_rows: options.KeepRows = False,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Bring TUNED, which forgot, within a --budget of BASE, and keep what it learned."""
    result = output.call("repair", locals())
    output.show_result(result, json, {"Model": out / "model", "Report": out / "report.html"})
    output.show_privacy(out, json)
    output.exit_if_over_budget(result)
