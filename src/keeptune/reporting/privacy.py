"""Keeping a user's text, directories and file names out of what they share."""

import os
import re
from collections.abc import Collection
from pathlib import PureWindowsPath
from typing import Any, TypeVar

from keeptune.errors import listed
from keeptune.runs.folder import RunFolder, hashed, read_record
from keeptune.runs.history import HISTORY_FILE, StoredHistory
from keeptune.runs.records import INSTRUCTIONS, Knowledge, Miss, Record, Result, RunData

T = TypeVar("T")
R = TypeVar("R", bound=Record)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", re.ASCII)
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
    short |= {stage.data: base_name(stage.data) for stage in result.line}
    line = [stage.model_copy(update={"data": short[stage.data]}) for stage in result.line]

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
    result = result.model_copy(update={"knowledge": result.knowledge and _unquoted(result.knowledge)})
    served = result.served and result.served.model_copy(update={"examples": []})
    hidden = {"prompt", "answer"}
    quoted = {"shown": {"__all__": {"row": hidden, "conflict": hidden}}}
    rows = result.rows and result.rows.model_validate(result.rows.model_dump(exclude=quoted))
    return result.model_copy(
        update={"answers": [], "task": task, "spillover": spillover, "served": served, "rows": rows}
    )


def _unquoted(knowledge: Knowledge) -> Knowledge:
    words = {"asked": {"__all__": {"question", "answer", "reply"}}}
    quoted: dict[str, Any] = {"documents": words, "control": words, "files": {"__all__": words}}
    return Knowledge.model_validate(knowledge.model_dump(exclude=quoted))


def without_text(run_data: RunData) -> RunData:
    """Only the built-in probes keep their text. All generations go: a tuned model can recite its data."""
    public = {name for name, probe in run_data.result.probes.items() if probe.builtin} - {INSTRUCTIONS}
    blank: dict[str, object] = {"pieces": [], "scored": [], "answer_before": None, "answer_after": None}
    items = [item if item.probe in public else item.model_copy(update=blank) for item in run_data.items]
    return RunData(
        result=without_answers(without_directories(run_data.result)),
        items=items,
        log=run_data.log,
        curve=run_data.curve,
        replies=[reply.model_copy(update={"before": None, "after": None}) for reply in run_data.replies],
    )


def quoting_files(folder: RunFolder) -> list[str]:
    """A tuned model's answers count, since it can recite its data, and so do warnings about rows."""
    run_data, settings = folder.run_data(), folder.manifest().settings
    result, system = run_data.result, settings.get("system")
    given = folder.manifest().requested.get("system")
    own = {
        name
        for name, probe in result.probes.items()
        if not probe.builtin or (system and name == INSTRUCTIONS)
    }
    path = folder.path / HISTORY_FILE
    lessons = read_record(path, StoredHistory).lessons if path.exists() else []
    quoting = {
        "report.html": settings.get("text", True),
        "result.json": result.warnings or result != without_answers(result),
        "scores.parquet": any(item.pieces for item in run_data.items if item.probe in own),
        "generations.parquet": run_data.generations,
        "behaviour.parquet": any(reply.after for reply in run_data.replies),
        "run.json": system != hashed(system),
        folder.job.name: given != hashed(given) and folder.job.exists(),
        HISTORY_FILE: any(
            one.rows or one.reading["system"] != hashed(one.reading["system"]) for one in lessons
        ),
    }
    return [name for name, quotes in quoting.items() if quotes]


def where_quoted(folder: RunFolder) -> str:
    if not (files := quoting_files(folder)):
        return "No file here quotes your text."
    export = folder.result().export
    model = "model/ does not"
    if export and export.has_system:
        names = "README.md", "chat_template.jinja", "chat_template.json"
        homes = [f"model/{name}" for name in names if (folder.model / name).exists()]
        model = f"model/ has only the system prompt, in {listed(homes)}"
    cures = [model] * folder.model.is_dir() + ["--no-text leaves it out"] * ("report.html" in files)
    return f"{listed(files, None)} can quote your text" + "".join(f"; {cure}" for cure in cures) + "."


def without_file_names(result: Result, files: Collection[str]) -> Result:
    """The data goes unnamed, and the probes `files` are numbered.

    A probe's name may be an ordinary word, so a sentence that has it is left out, and not reworded.
    """
    roles = {name: probe.role for name, probe in result.probes.items() if name in files}
    numbered = {name: f"{role} file {place}" for place, (name, role) in enumerate(roles.items(), 1)}
    named = re.compile("|".join(rf"(?<!\w){re.escape(name)}(?!\w)" for name in files) or r"(?!)")

    def renamed(by_probe: dict[str, T]) -> dict[str, T]:
        return {numbered.get(name, name): one for name, one in by_probe.items()}

    def kept(sentence: str) -> str:
        return "" if named.search(sentence) else sentence

    verdict, training, task, budget = result.verdict, result.training, result.task, result.budget
    steering, repair, drift = result.steering, result.repair, result.drift
    said = {
        "headline": kept(verdict.headline)
        or f"Learning: {verdict.learning}. Retention: {verdict.retention}.",
        "learned": kept(verdict.learned),
        "lost": kept(verdict.lost),
    }
    return result.model_copy(
        update={
            "verdict": verdict.model_copy(update=said),
            "probes": renamed(result.probes),
            "training": training and training.model_copy(update={"data": "Not named"}),
            "line": [stage.model_copy(update={"data": "its own data"}) for stage in result.line],
            "task": task and task.model_copy(update={"probe": numbered.get(task.probe, task.probe)}),
            "budget": budget and budget.model_copy(update={"reasons": list(filter(kept, budget.reasons))}),
            "steering": steering and steering.model_copy(update={"drift": renamed(steering.drift)}),
            "repair": repair and repair.model_copy(update={"probes": renamed(repair.probes)}),
            "drift": drift
            and drift.model_copy(update={"probes": renamed(drift.probes), "lost": kept(drift.lost)}),
            "faults": [
                fault.model_copy(update={"message": named.sub("a probe", fault.message)})
                for fault in result.faults
            ],
        }
    )
