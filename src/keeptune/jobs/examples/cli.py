from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from keeptune.setup import flags, output

app = typer.Typer(no_args_is_help=True, help="Find the rows that a model keeps forgetting, or never needs.")

_Ranking = Annotated[Path, Argument(metavar="DIR", help="The folder of `examples rank`.")]
_Eval = Annotated[str | None, flags.held_out("--eval", "Test rows, if the data has none of its own.")]
_Data = Annotated[str | None, Option(metavar="DATA", help="The ranked data, if it has moved.")]


@app.command()
def rank(
    data: Annotated[
        str,
        Argument(metavar="DATA", help="Text with or without labels; class folders, IDX or npz of images."),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Where examples.csv and the report go.")],
    model: Annotated[
        str | None, flags.training("MODEL", "A hub id or folder; or cnn, resnet18 or words.")
    ] = None,
    method: Annotated[
        str | None, flags.training("NAME", "plain, or skip-unforgettable to save time.")
    ] = None,
    epochs: Annotated[int | None, flags.training("N", "Passes over DATA; at least 2.")] = None,
    seeds: flags.Seeds = None,
    batch_size: flags.BatchSize = None,
    lr: flags.LearningRate = None,
    eval: _Eval = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="The paper's settings: mnist, permuted-mnist or cifar10.")
    ] = None,
    max_length: Annotated[
        int | None, flags.reading("N", "Tokens a row of text. Labelled text is cut to it.")
    ] = None,
    column: flags.Column = None,
    encoding: flags.Encoding = None,
    no_text: flags.NoText = False,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Train on DATA, and rank its rows by how often they are forgotten."""
    output.run("examples.rank", locals(), {"Table": out / "examples.csv", "Report": out / "report.html"})


@app.command()
def prune(
    ranking: _Ranking,
    out: Annotated[Path, Option(metavar="PATH", help="The smaller data set. It must not exist.")],
    remove: Annotated[
        str | None, Option(metavar="30%", help="The share to remove. Default: the unforgettable rows.")
    ] = None,
    verify: Annotated[bool, Option("--verify", help="Retrain, against random removal and none.")] = False,
    seeds: Annotated[int | None, flags.training("N", "How many seeds --verify runs; 1 by default.")] = None,
    eval: _Eval = None,
    data: _Data = None,
    json: flags.Json = False,
) -> None:
    """Write the data without its least forgotten rows, in the form that it came in."""
    output.run("examples.prune", locals(), {"Data": out})


@app.command()
def alternate(
    ranking: _Ranking,
    out: Annotated[Path, Option(metavar="DIR", help="Where the report goes.")],
    size: Annotated[int, Option(metavar="N", help="Rows in each half.")] = 5000,
    epochs: Annotated[int, flags.training("N", "Passes over a half in each turn.")] = 20,
    turns: Annotated[int, flags.training("N", "Turns in all, counting both halves.")] = 4,
    data: _Data = None,
    json: flags.Json = False,
) -> None:
    """Train on two halves in turn: random ones, and then halves split by forgetting."""
    output.run("examples.alternate", locals(), {"Report": out / "report.html"})
