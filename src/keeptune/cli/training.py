"""Flags that mean the same in every command that trains."""

from typing import Annotated, Any

from typer import Option


def flag(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Training")


AnchorData = Annotated[str | None, flag("FILE", "Your old text, in place of the model's samples.")]
Lora = Annotated[int | None, flag("RANK", "0 trains all weights. Default: by free memory.")]
Steps = Annotated[int | None, flag("N", "Optimiser steps.")]
Epochs = Annotated[float | None, flag("N", "Passes over DATA.")]
BatchSize = Annotated[int | None, flag("N", "Rows a step.")]
Rate = Annotated[float | None, flag("X", "Peak learning rate.")]
Seed = Annotated[int | None, flag("N", "Default: 0.")]
CheckpointEvery = Annotated[int | None, flag("STEPS", "Default: every five minutes.")]
Scorer = Annotated[str | None, flag("DIR", "For --method train-attention: the folder of `facts meta-train`.")]
FourBit = Annotated[
    bool,
    Option("--4bit", help="QLoRA: hold the base in 4 bits, with bitsandbytes.", rich_help_panel="Training"),
]
Log = Annotated[list[str] | None, flag("NAME", "Also log to tensorboard, wandb or mlflow. Repeatable.")]
Fsdp = Annotated[
    bool,
    Option(
        "--fsdp", help="Under torchrun: divide the weights between the processes.", rich_help_panel="Training"
    ),
]
