"""Flags that mean the same in every command that trains."""

from typing import Annotated, Any

from typer import Option


def flag(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Training")


def _switch(name: str, text: str) -> Any:
    return Option(name, help=text, rich_help_panel="Training")


AnchorData = Annotated[str | None, flag("FILE", "Your old text, in place of the model's samples.")]
Lora = Annotated[
    int | None, flag("RANK", "0 trains all weights. Default: 0 if that fits in memory, else 16.")
]
Adapter = Annotated[bool, _switch("--adapter", "Save the LoRA adapter, not a merged model.")]
Steps = Annotated[int | None, flag("N", "Optimiser steps.")]
Epochs = Annotated[float | None, flag("N", "Passes over DATA.")]
BatchSize = Annotated[int | None, flag("N", "Rows a step.")]
Rate = Annotated[float | None, flag("X", "Learning rate: the peak, where it has a schedule.")]
Seed = Annotated[int | None, flag("N", "Random seed; 0 by default.")]
Seeds = Annotated[int | None, flag("N", "How many seeds to run.")]
CheckpointEvery = Annotated[int | None, flag("STEPS", "Save this often. Default: every five minutes.")]
Scorer = Annotated[str | None, flag("DIR", "For --method train-attention: the folder of `facts meta-train`.")]
FourBit = Annotated[bool, _switch("--4bit", "QLoRA: hold the base in 4 bits, with bitsandbytes.")]
Log = Annotated[list[str] | None, flag("NAME", "Also log to tensorboard, wandb or mlflow. Repeatable.")]
Fsdp = Annotated[bool, _switch("--fsdp", "Under a launcher: divide the weights between the processes.")]
