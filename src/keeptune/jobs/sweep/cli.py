from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from keeptune.errors import RunError
from keeptune.setup import flags, output

_PRIVATE = (
    "arms/*.toml hold --system and your config as given, and warnings in result.json can quote a row. Unless "
    "made with --no-text, run.json and the reports and tables quote your text, and a model/ has the "
    "system prompt."
)


def _comparing(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Comparing")


def sweep(
    model: flags.Model,
    data: flags.Data,
    out: Annotated[Path, Option(metavar="DIR", help="The sweep's folder: its arms, table and report.")],
    method: Annotated[
        list[str] | None,
        _comparing(
            "NAME", "Compare it with plain training. Repeatable; a+b is a stack, and all is every method."
        ),
    ] = None,
    time: Annotated[str | None, _comparing("30m", "The time for all arms. Raise it to run more.")] = None,
    budget: Annotated[
        str | None,
        _comparing("2%", "Pick the most learning within this rise of perplexity; exit with 1 if no arm is."),
    ] = None,
    lr: Annotated[float | None, _comparing("X", "One learning rate: the centre of those tried.")] = None,
    anchor_data: flags.AnchorData = None,
    lora: flags.Lora = None,
    adapter: flags.Adapter = False,
    steps: Annotated[
        int | None, flags.training("N", "Steps of every arm. Default: what fits --time.")
    ] = None,
    epochs: flags.Epochs = None,
    batch_size: flags.BatchSize = None,
    beta: flags.Beta = None,
    sft_weight: flags.SftWeight = None,
    chosen_only: flags.ChosenOnly = False,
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
    trust_remote_code: flags.TrustRemoteCode = False,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Compare methods on DATA within a time allowance, and recommend the run to make."""
    result = output.run("sweep", locals(), {"Report": out / "report.html", "Table": out / "results.csv"})
    output.say_privacy(_PRIVATE, aside=True)  # standard output ends with the command
    if not result.with_status("done"):
        raise RunError("No arm finished. The list above gives the reasons.")
    if result.budget is not None and not (result.recommendation and result.recommendation.within_budget):
        raise Exit(output.OVER_BUDGET)
