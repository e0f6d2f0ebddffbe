from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keeptune.errors import InputError
from keeptune.setup import flags, output


def tune(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A hub id, or the folder of a model, an adapter or a run.")
    ] = None,
    data: Annotated[
        list[str] | None, Argument(metavar="DATA...", help="The files, folders or hub data sets to learn.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder: model, scores and report.")
    ] = None,
    method: Annotated[
        list[str] | None,
        flags.training(
            "NAME", "anchor (the default), plain, replay, ewc and others. Repeat it, or write a+b, to stack."
        ),
    ] = None,
    anchor_data: flags.AnchorData = None,
    scorer: flags.Scorer = None,
    lora: flags.Lora = None,
    lora_alpha: flags.LoraAlpha = None,
    lora_dropout: flags.LoraDropout = None,
    lora_target_modules: flags.LoraTargetModules = None,
    adapter: flags.Adapter = False,
    four_bit: flags.FourBit = False,
    steps: flags.Steps = None,
    epochs: flags.Epochs = None,
    batch_size: flags.BatchSize = None,
    lr: flags.LearningRate = None,
    lr_scheduler: flags.LrScheduler = None,
    early_stopping: flags.EarlyStopping = None,
    beta: flags.Beta = None,
    sft_weight: flags.SftWeight = None,
    chosen_only: flags.ChosenOnly = False,
    seed: flags.Seed = None,
    checkpoint_every: flags.CheckpointEvery = None,
    fsdp: flags.Fsdp = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the plan and its memory; load no weights.")
    ] = False,
    gpu_memory: Annotated[
        str | None,
        Option(metavar="24GB", help="With --dry-run: plan for this GPU, or for several, as 8x80GB."),
    ] = None,
    log: flags.Log = None,
    eval_learn: flags.EvalLearn = None,
    eval_keep: flags.EvalKeep = None,
    probe_tokens: Annotated[
        int | None, flags.measuring("N", "Sample each probe down to N tokens; 0 turns measuring off.")
    ] = None,
    prompts: flags.Prompts = None,
    budget: Annotated[
        str | None,
        flags.measuring("2%", "Steer to keep the rise of perplexity within it. Exit with 1 on a miss."),
    ] = None,
    strict: flags.Strict = False,
    max_length: flags.MaxLength = None,
    system: flags.System = None,
    chat_template: flags.ChatTemplate = None,
    weight: flags.Weight = None,
    column: flags.Column = None,
    group_by: flags.GroupBy = None,
    encoding: flags.Encoding = None,
    earlier_data: flags.EarlierData = None,
    no_text: flags.NoText = False,
    keep_rows: flags.KeepRows = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    config: Annotated[
        Path | None,
        Option(metavar="FILE.toml", help="Settings, or the whole job with MODEL, DATA and --out. Flags win."),
    ] = None,
    json: flags.Json = False,
) -> None:
    """Fine-tune MODEL on DATA without forgetting, and show what was learned and lost."""
    given = dict(locals())
    from keeptune.jobs.tune.job_file import read_job

    job = given["config"] = read_job(config)
    if given.pop("dry_run"):
        outline = output.call("dry_run", given)
        output.show(outline, type(outline).report, json, {})
        return
    if given.pop("gpu_memory") is not None:
        raise InputError("--gpu-memory names a GPU to plan for. Add --dry-run, or leave it out.")
    result = output.call("tune", given)
    out = out or Path(job["out"])
    output.end_run(result, json, out, Model=out / "model")


def repair(
    base: flags.Base,
    tuned: flags.Tuned,
    data: Annotated[list[str], Argument(metavar="DATA...", help="What it was tuned on, or rows like it.")],
    out: Annotated[Path, Option(metavar="DIR", help="The run folder: repaired model, scores and report.")],
    budget: Annotated[
        str | None,
        flags.measuring("2%", "Required: the rise of perplexity that may stay. Exit with 1 on a miss."),
    ] = None,
    anchor_data: flags.AnchorData = None,
    lora: flags.Lora = None,
    steps: flags.Steps = None,
    batch_size: flags.BatchSize = None,
    lr: flags.LearningRate = None,
    seed: flags.Seed = None,
    checkpoint_every: flags.CheckpointEvery = None,
    log: flags.Log = None,
    eval_learn: flags.EvalLearn = None,
    eval_keep: flags.EvalKeep = None,
    probe_tokens: flags.ProbeTokens = None,
    strict: flags.Strict = False,
    max_length: flags.MaxLength = None,
    system: flags.System = None,
    weight: flags.Weight = None,
    column: flags.Column = None,
    group_by: flags.GroupBy = None,
    encoding: flags.Encoding = None,
    earlier_data: flags.EarlierData = None,
    no_text: flags.NoText = False,
    keep_rows: flags.KeepRows = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Bring TUNED, which forgot, within a --budget of BASE, and keep what it learned."""
    output.end_run(output.call("repair", locals()), json, out, Model=out / "model")


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the two runs go.")] = Path("runs/demo"),
    json: flags.Json = False,
) -> None:
    """Teach a small chat model a job twice, plain and protected, and compare their answers."""
    results = output.call("demo", locals())
    if json:
        print(dumps({name: result.model_dump(mode="json") for name, result in results.items()}, indent=2))
        return
    from keeptune.reporting.run import side_by_side

    output.show(results, side_by_side, json, {"Report": out / "report.html"})
