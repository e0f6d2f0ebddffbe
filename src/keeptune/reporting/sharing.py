"""Take out of a run what its owner may not want to pass on: their text and their directories."""

import os
import re
from pathlib import PureWindowsPath
from typing import TypeVar

from keeptune.runs.records import INSTRUCTIONS, Miss, Record, Result, RunData

R = TypeVar("R", bound=Record)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# The directories of an absolute path inside a sentence, up to the last separator.
_DIRECTORIES = re.compile(r"""(?<![^\s'"`(=])(?:~|\.{1,2}|[A-Za-z]:)?[/\\](?:[^\s/\\'"`]+[/\\])+""")


def is_hub_id(name: str) -> bool:
    # `runs/music` has the form of a hub id, so the disk decides, as it does when transformers loads it.
    return bool(_HUB_ID.fullmatch(name)) and not os.path.exists(name)  # noqa: PTH110 (Path.exists can raise)


def base_name(path: str) -> str:
    return PureWindowsPath(path).name or "."  # it splits at both kinds of separator


def model_name(name: str) -> str:
    return name if is_hub_id(name) else base_name(name)


def shareable(result: R, *paths: str) -> R:
    """Its `model` and the fields `paths` lose their directories. Warnings go, because they can quote rows."""
    fields = dict(result)
    short = {field: base_name(fields[field]) for field in paths}
    return result.model_copy(update=short | {"model": model_name(fields["model"]), "warnings": []})


def without_directories(result: Result) -> Result:
    """Paths become base names, in messages too. Warnings go, because they can quote rows."""
    short = {name: model_name(name) for name in (result.base, result.tuned)}
    training = result.training
    if training:
        short[result.tuned] = base_name(result.tuned)
        short[training.data] = base_name(training.data)
        training = training.model_copy(update={"data": short[training.data]})

    repair = result.repair
    if repair:
        source = repair.source
        short[source] = model_name(source)
        repair = repair.model_copy(update={"source": short[source]})
    short |= {lesson.data: base_name(lesson.data) for lesson in result.line}
    line = [lesson.model_copy(update={"data": short[lesson.data]}) for lesson in result.line]

    def scrub(message: str) -> str:
        # Known paths first, since they may be relative or hold spaces.
        for path in sorted(filter(None, short), key=len, reverse=True):
            message = message.replace(path, short[path])
        return _DIRECTORIES.sub("", message)

    faults = [fault.model_copy(update={"message": scrub(fault.message)}) for fault in result.faults]
    return result.model_copy(
        update={
            "base": short[result.base],
            "tuned": short[result.tuned],
            "training": training,
            "repair": repair,
            "line": line,
            "faults": faults,
            "warnings": [],
        }
    )


def without_answers(result: Result) -> Result:
    """The names of JSON fields go too, since they come from the user's rows."""
    task, spillover = result.task, result.spillover
    if task:
        task = task.model_copy(update={"fields": {}, "wrong": [Miss(line=miss.line) for miss in task.wrong]})
    if spillover:
        spillover = spillover.model_copy(update={"examples": []})
    return result.model_copy(update={"answers": [], "task": task, "spillover": spillover})


def without_text(evidence: RunData) -> RunData:
    """Only the built-in probes keep their text. All generations go: a tuned model can recite its data."""
    public = {name for name, probe in evidence.result.probes.items() if probe.builtin} - {INSTRUCTIONS}
    blank: dict[str, object] = {"pieces": [], "scored": [], "answer_before": None, "answer_after": None}
    items = [item if item.probe in public else item.model_copy(update=blank) for item in evidence.items]
    return RunData(
        result=without_answers(without_directories(evidence.result)),
        items=items,
        log=evidence.log,
        curve=evidence.curve,
        replies=[reply.model_copy(update={"before": None, "after": None}) for reply in evidence.replies],
    )
