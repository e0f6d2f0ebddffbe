from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from keeptune.errors import RunError
from keeptune.setup import flags, output

app = typer.Typer(no_args_is_help=True, help="Add tasks to one classifier over time: CTR and its baselines.")

_Folder = Annotated[Path, Argument(metavar="DIR", help="The task model.")]
_Name = Annotated[str, Argument(metavar="NAME", help="The task's name.")]
_Model = Annotated[str | None, flags.training("MODEL", "A BERT-like encoder. Default: all-MiniLM-L6-v2.")]
_Epochs = Annotated[int | None, flags.training("N", "Passes over a task's rows; 5 by default.")]
_MaxLength = Annotated[int | None, flags.reading("N", "Tokens a row; 128 by default. The rest is cut.")]


@app.command()
def add(
    folder: _Folder,
    name: _Name,
    file: Annotated[str, Argument(metavar="FILE", help="Texts, or pairs of texts, with their labels.")],
    model: _Model = None,
    method: Annotated[
        str | None, flags.training("NAME", "ctr (the default), merged and others. The first task fixes it.")
    ] = None,
    eval: Annotated[
        str | None, flags.held_out("--eval", "Rows to score on; else a tenth is held out.")
    ] = None,
    epochs: _Epochs = None,
    batch_size: flags.BatchSize = None,
    lr: flags.LearningRate = None,
    max_length: _MaxLength = None,
    seed: flags.Seed = None,
    column: flags.Column = None,
    encoding: flags.Encoding = None,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Learn one more task, without the data of the others. A failed run changes nothing."""
    output.run("tasks.add", locals(), {"Report": folder / "report.html"})


@app.command()
def predict(
    folder: _Folder,
    name: _Name,
    file: Annotated[str, Argument(metavar="FILE", help="Texts, or pairs of texts.")],
    batch_size: Annotated[int | None, Option(metavar="N", help="Rows at a time.")] = None,
    column: flags.Column = None,
    encoding: flags.Encoding = None,
) -> None:
    """Print a line of JSON for each row, with its label and the probabilities."""
    given = output.arguments(locals())
    try:
        for one in output.function("tasks.predict")(**given):
            line = one.model_dump_json(exclude=None if one.error else {"error"}, ensure_ascii=True)
            print(line, flush=True)
    except KeyboardInterrupt:
        raise RunError("Interrupted. Only the rows printed so far have an answer.") from None


@app.command()
def run(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="A folder of tasks, or a protocol: asc, dsc-small, dsc-full, 20newsgroups or mixed.",
        ),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Where to write. Finished runs are not repeated.")],
    data: Annotated[str | None, Option(metavar="DIR", help="The data, if SOURCE names a protocol.")] = None,
    model: _Model = None,
    method: Annotated[
        list[str] | None, flags.training("NAME", "One to compare, such as ctr or ewc@frozen. Repeatable.")
    ] = None,
    tasks: Annotated[
        list[str] | None,
        Option("--task", metavar="NAME", help="Only these tasks, in this order. Repeatable."),
    ] = None,
    orders: Annotated[int | None, Option(metavar="N", help="The given order, and N - 1 random ones.")] = None,
    seeds: flags.Seeds = None,
    rows: Annotated[int | None, Option(metavar="N", help="Train on at most N rows a task.")] = None,
    test_rows: Annotated[int | None, Option(metavar="N", help="Score at most N rows a task.")] = None,
    dev: Annotated[bool, Option("--dev", help="Score validation rows, to choose settings on.")] = False,
    epochs: _Epochs = None,
    batch_size: flags.BatchSize = None,
    lr: flags.LearningRate = None,
    max_length: _MaxLength = None,
    column: flags.Column = None,
    encoding: flags.Encoding = None,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Compare methods over a sequence of tasks: scores by stage, forgetting and transfer."""
    output.run("tasks.run", locals(), {"Report": out / "report.html"})
