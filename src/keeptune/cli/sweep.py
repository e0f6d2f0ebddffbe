from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from keeptune.cli import options, output, training
from keeptune.errors import RunError

if TYPE_CHECKING:
    from keeptune.runs.sweep import SweepResult

_COMPARING = "Comparing"
_PRIVATE = (
    "arms/*.toml hold --system and your config as given, and warnings in result.json can quote a row. Unless "
    "made with --no-text, run.json and the reports and tables quote your text. A model/ does not."
)


def sweep(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, Option(metavar="DIR", help="The sweep's folder: its arms, table and report.")],
    method: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Compare it with plain training. Repeatable; a+b is a stack, and all is every method.",
            rich_help_panel=_COMPARING,
        ),
    ] = None,
    time: Annotated[
        str | None,
        Option(metavar="30m", help="The time for all arms. Raise it to go on.", rich_help_panel=_COMPARING),
    ] = None,
    budget: Annotated[
        str | None,
        Option(
            metavar="2%",
            help="Pick the most learning within this rise of perplexity; exit with 1 if no arm is.",
            rich_help_panel=_COMPARING,
        ),
    ] = None,
    lr: Annotated[
        float | None,
        Option(metavar="X", help="One rate: the centre of those tried.", rich_help_panel=_COMPARING),
    ] = None,
    anchor_data: training.AnchorData = None,
    lora: training.Lora = None,
    adapter: training.Adapter = False,
    steps: Annotated[int | None, training.flag("N", "Steps of every arm. Default: what fits --time.")] = None,
    epochs: training.Epochs = None,
    batch_size: training.BatchSize = None,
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
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Compare methods on DATA within a time allowance, and recommend the run to make."""
    result = output.call("sweep", locals())
    show_sweep(result, json, {"Report": out / "report.html", "Table": out / "results.csv"})
    output.last_line(_PRIVATE, aside=True)  # standard output ends with the command
    if not result.with_status("done"):
        raise RunError("No arm finished. The list above gives the reasons.")
    if result.budget is not None and not (result.recommendation and result.recommendation.within_budget):
        raise Exit(output.OVER_BUDGET)


def show_sweep(result: "SweepResult", as_json: bool, paths: dict[str, Path]) -> None:
    from keeptune.reporting.formats import printable
    from keeptune.reporting.sweep import sweep_summary

    if as_json:
        print(result.model_dump_json(indent=2, ensure_ascii=True))
        return
    advice = result.recommendation
    output.show(
        sweep_summary(result), paths | ({"Model": Path(advice.model)} if advice and advice.model else {})
    )
    if advice:
        print(f"\nThe command that trains it:\n{printable(advice.command)}")
