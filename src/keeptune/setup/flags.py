"""Arguments and flags that mean the same in every command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from keeptune.errors import InputError

_READING, _MEASURING, _TRAINING = "Reading the data", "Measuring", "Training"


def measuring(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=_MEASURING)


def reading(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=_READING)


def training(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=_TRAINING)


def _switch(name: str, text: str) -> Any:
    return Option(name, help=text, rich_help_panel=_TRAINING)


def held_out(flag: str, text: str) -> Any:
    """One file of rows like the training data, under `tune`'s name for those or the command's own."""
    return Option("--eval-learn", flag, metavar="FILE", help=text)


Model = Annotated[
    str, Argument(metavar="MODEL", help="A hub id, or the folder of a model, an adapter or a run.")
]
Data = Annotated[list[str], Argument(metavar="DATA...", help="The files, folders or hub data sets to learn.")]
Base = Annotated[str, Argument(metavar="BASE", help="The model before: a hub id or a folder.")]
Tuned = Annotated[str, Argument(metavar="TUNED", help="The model or adapter after, made by any tool.")]

Column = Annotated[list[str] | None, reading("ROLE=NAME", "Map a column, as in prompt=Ticket. Repeatable.")]
System = Annotated[str | None, reading("TEXT", "System prompt for conversations that have none.")]
ChatTemplate = Annotated[str | None, reading("FILE", "A Jinja chat template, in place of the model's.")]
GroupBy = Annotated[str | None, reading("COLUMN", "Keep rows that share it on one side of the split.")]
Encoding = Annotated[
    list[str] | None,
    reading("[FILE=]NAME", "Encoding of the files that are not Unicode, or of one. Repeatable."),
]
Weight = Annotated[list[str] | None, reading("FILE=N", "Read one data file N times as often. Repeatable.")]
MaxLength = Annotated[int | None, reading("N", "Tokens a row. Longer documents are cut into windows.")]
EvalLearn = Annotated[
    list[str] | None, measuring("[NAME=]FILE", "Held-out rows that show what was learned. Repeatable.")
]
EvalKeep = Annotated[
    list[str] | None,
    measuring("[NAME=]FILE", "Rows that must not be forgotten. Measured, never trained on. Repeatable."),
]
ProbeTokens = Annotated[int | None, measuring("N", "Sample each probe down to N tokens.")]
Prompts = Annotated[
    str | None,
    measuring("FILE", "Your own prompts, one a line or as rows, to see answered before and after."),
]
Strict = Annotated[
    bool, Option("--strict", help="Also fail the budget when it is inconclusive.", rich_help_panel=_MEASURING)
]
NoText = Annotated[bool, Option("--no-text", help="Leave your text out of the report, for sharing.")]
KeepRows = Annotated[
    bool, Option("--keep-rows", help="Store training rows in the run folder, to tune it again elsewhere.")
]
EarlierData = Annotated[
    list[str] | None, reading("FILE", "An earlier stage's data, if the cache lacks its rows. Repeatable.")
]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="Rare settings. Flags win over them.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run code that comes with the model.")]
Json = Annotated[bool, Option("--json", help="Print the result alone, as JSON.")]

AnchorData = Annotated[str | None, training("FILE", "Your old text, in place of the model's samples.")]
Lora = Annotated[
    int | None, training("RANK", "0 trains all weights. Default: 0 if that fits in memory, else 16.")
]
LoraAlpha = Annotated[float | None, training("X", "LoRA's update is scaled by X / RANK. Default: 2 * RANK.")]
LoraDropout = Annotated[float | None, training("P", "Dropout on LoRA's inputs. Default: 0.")]
LoraTargetModules = Annotated[
    str | None, training("NAMES", "The layers that LoRA adapts, as in q_proj,v_proj. Default: all-linear.")
]
Adapter = Annotated[bool, _switch("--adapter", "Save the LoRA adapter, not a merged model.")]
Steps = Annotated[int | None, training("N", "Optimiser steps.")]
Epochs = Annotated[float | None, training("N", "Passes over DATA.")]
BatchSize = Annotated[int | None, training("N", "Rows a step.")]
LearningRate = Annotated[float | None, training("X", "Learning rate: the peak, where it has a schedule.")]
LrScheduler = Annotated[
    str | None, training("NAME", "After warm-up: linear (the default), cosine or constant.")
]
EarlyStopping = Annotated[
    bool | None,
    _switch(
        "--early-stopping/--no-early-stopping",
        "Stop when validation loss is flat. Default: on, unless --steps or --epochs is given.",
    ),
]
Beta = Annotated[float | None, training("X", "DPO on pairs: higher stays nearer the base. Default: 0.1.")]
SftWeight = Annotated[float | None, training("X", "DPO on pairs: add this much of the chosen answer's loss.")]
ChosenOnly = Annotated[bool, _switch("--chosen-only", "Of pairs, learn the chosen answers, without DPO.")]
Seed = Annotated[int | None, training("N", "Random seed; 0 by default.")]
Seeds = Annotated[int | None, training("N", "How many seeds to run.")]
CheckpointEvery = Annotated[int | None, training("STEPS", "Save this often. Default: every five minutes.")]
Scorer = Annotated[
    str | None, training("DIR", "For --method train-attention: the folder of `facts meta-train`.")
]
FourBit = Annotated[bool, _switch("--4bit", "QLoRA: hold the base in 4 bits, with bitsandbytes.")]
Log = Annotated[list[str] | None, training("NAME", "Also log to tensorboard, wandb or mlflow. Repeatable.")]
Fsdp = Annotated[bool, _switch("--fsdp", "Under a launcher: divide the weights between the processes.")]


def pairs(entries: list[str] | None, flag: str, form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in entries or []:
        name, _, value = entry.partition("=")
        if not (name and value):
            raise InputError(f"{flag} {entry} lacks a name or a value. Write it as {flag} {form}.")
        if name in found:
            raise InputError(f"{flag} {name} is given twice. Give it once.")
        found[name] = value
    return found


def weighted(files: list[str], entries: list[str]) -> list[tuple[str, float]]:
    if not files:
        raise InputError('--weight needs DATA. In --config, write data = { "a.csv" = 3, "b.csv" = 1 }.')
    weights: dict[Path, float] = {}
    for entry in entries:
        file, _, number = entry.rpartition("=")
        path = Path(file).expanduser() if file.startswith("~/") else Path(file)
        if not file or path not in map(Path, files):
            raise InputError(
                f"--weight {entry} names none of the data files. Write it like --weight {files[-1]}=3."
            )
        if path in weights:
            raise InputError(f"--weight {file} is given twice. Give it once.")
        try:
            weights[path] = float(number)
        except ValueError:
            raise InputError(f"--weight {entry} lacks a number. Write it like --weight {file}=1.5.") from None
    return [(file, weights.get(Path(file), 1)) for file in files]


def column_map(entries: list[str] | None) -> dict[str, str] | None:
    return pairs(entries, "--column", "ROLE=NAME, like prompt=Ticket") or None
