import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from keeptune.setup import flags, output


def study(
    plan: Annotated[
        str,
        Argument(
            metavar="PLAN", help="A TOML file, or quick, data-matched, compute-matched or finetune-only."
        ),
    ],
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The study's folder, unless --dry-run. Its stages are not redone."),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=FILE",
            help="A data set of the plan; built-in plans read general and domain. Repeatable.",
        ),
    ] = None,
    values: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=A,B", help="The choices for one of the plan's variables. Repeatable."),
    ] = None,
    seeds: flags.Seeds = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="One of the plan's presets, such as published.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print arms, tokens and time; train nothing.")] = False,
    fsdp: flags.Fsdp = False,
    log: flags.Log = None,
    json: flags.Json = False,
) -> None:
    """Train through several stages, over a grid of settings and seeds, and see what each arm retains."""
    given = locals() | {
        "data": flags.pairs(data, "--data", "NAME=FILE"),
        "values": {name: _choices(text) for name, text in flags.pairs(values, "--set", "NAME=A,B").items()},
    }
    paths = {"Report": out / "report.html", "Table": out / "results.csv"} if out and not dry_run else {}
    output.run("study", given, paths)


def _choices(text: str) -> list[Any]:
    """TOML values, or else bare words."""
    try:
        return tomllib.loads(f"choices = [{text}]")["choices"]
    except tomllib.TOMLDecodeError:
        return [_word(word.strip()) for word in text.split(",")]


def _word(text: str) -> Any:
    """TOML refuses .5, and the report plots only numbers."""
    for kind in int, float:
        with suppress(ValueError):
            return kind(text)
    return text
