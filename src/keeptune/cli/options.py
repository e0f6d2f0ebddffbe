"""Flags that mean the same in every command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from keeptune.errors import InputError

_READING, _MEASURING = "Reading the data", "Measuring"

Column = Annotated[
    list[str] | None,
    Option(
        metavar="ROLE=NAME", help="Map a column, as in prompt=Ticket. Repeatable.", rich_help_panel=_READING
    ),
]
System = Annotated[
    str | None,
    Option(metavar="TEXT", help="System prompt for conversations that have none.", rich_help_panel=_READING),
]
GroupBy = Annotated[
    str | None,
    Option(
        metavar="COLUMN", help="Keep rows that share it on one side of the split.", rich_help_panel=_READING
    ),
]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="Encoding of the files, if not Unicode.", rich_help_panel=_READING),
]
MaxLength = Annotated[
    int | None,
    Option(
        metavar="N", help="Tokens a row. Longer documents are cut into windows.", rich_help_panel=_READING
    ),
]
EvalLearn = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]FILE", help="Rows that show what was learned.", rich_help_panel=_MEASURING),
]
EvalKeep = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]FILE",
        help="Rows that must not be forgotten. Measured, never trained on. Repeatable.",
        rich_help_panel=_MEASURING,
    ),
]
ProbeTokens = Annotated[
    int | None,
    Option(
        metavar="N", help="Sample each probe down to this; 0 turns measuring off.", rich_help_panel=_MEASURING
    ),
]
Budget = Annotated[
    str | None,
    Option(
        metavar="2%",
        help="Exit with 1 if perplexity on a keep probe rises by more.",
        rich_help_panel=_MEASURING,
    ),
]
Prompts = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Your own prompts, one a line or as rows, to see answered before and after.",
        rich_help_panel=_MEASURING,
    ),
]
LmEval = Annotated[
    str | None,
    Option(
        metavar="TASKS",
        help="Also compare on lm-eval tasks: names, YAML files or folders, with commas between.",
        rich_help_panel=_MEASURING,
    ),
]
LmEvalLimit = Annotated[
    int | None,
    Option(metavar="N", help="Use the first N documents of each task.", rich_help_panel=_MEASURING),
]
Stress = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Report how much of what was learned survives a short run on this file. Needs --eval-learn.",
        rich_help_panel=_MEASURING,
    ),
]
StressSteps = Annotated[
    int | None,
    Option(metavar="N", help="Steps of that run; 30 by default.", rich_help_panel=_MEASURING),
]
Strict = Annotated[
    bool, Option("--strict", help="Also fail the budget when it is inconclusive.", rich_help_panel=_MEASURING)
]
NoText = Annotated[bool, Option("--no-text", help="Leave your text out of the report, for sharing.")]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="Rare settings. Flags win over them.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run code that comes with the model.")]
Json = Annotated[bool, Option("--json", help="Print the result alone, as JSON.")]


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


def column_map(entries: list[str] | None) -> dict[str, str] | None:
    return pairs(entries, "--column", "ROLE=NAME, like prompt=Ticket") or None
