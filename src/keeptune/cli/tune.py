from pathlib import Path
from typing import Annotated

from typer import Option

from keeptune.cli import options, output, training


def tune(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, Option(metavar="DIR", help="The run folder: model, scores and report.")],
    method: Annotated[
        list[str] | None,
        training.flag(
            "NAME", "anchor (the default), plain, replay, ewc and others. Repeat it, or write a+b, to stack."
        ),
    ] = None,
    anchor_data: training.AnchorData = None,
    scorer: training.Scorer = None,
    lora: training.Lora = None,
    adapter: training.Adapter = False,
    four_bit: training.FourBit = False,
    steps: training.Steps = None,
    epochs: training.Epochs = None,
    batch_size: training.BatchSize = None,
    lr: training.Rate = None,
    seed: training.Seed = None,
    checkpoint_every: training.CheckpointEvery = None,
    fsdp: training.Fsdp = False,
    log: training.Log = None,
    eval_learn: options.EvalLearn = None,
    eval_keep: options.EvalKeep = None,
    probe_tokens: Annotated[
        int | None, options.measuring("N", "Sample each probe down to N tokens; 0 turns measuring off.")
    ] = None,
    prompts: options.Prompts = None,
    budget: Annotated[
        str | None,
        options.measuring("2%", "Steer to keep the rise of perplexity within it. Exit with 1 on a miss."),
    ] = None,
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
    """Fine-tune MODEL on DATA without forgetting, and show what was learned and lost."""
    result = output.call("tune", locals())
    output.show_result(result, json, {"Model": out / "model", "Report": out / "report.html"})
    output.show_privacy(out, json)
    output.exit_if_over_budget(result)
