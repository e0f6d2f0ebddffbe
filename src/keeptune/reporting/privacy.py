"""Saying which files of a run quote its owner, and keeping the names of their files off the model card."""

import re
from collections.abc import Collection
from typing import TypeVar

from keeptune.errors import listed
from keeptune.reporting.sharing import without_answers
from keeptune.runs.folder import RunFolder, hashed, read_record
from keeptune.runs.lessons import LESSONS_FILE, Lessons
from keeptune.runs.records import INSTRUCTIONS, Result

T = TypeVar("T")


def quoting_files(folder: RunFolder) -> list[str]:
    """A tuned model's answers count, since it can recite its data, and so do warnings about rows."""
    evidence, settings = folder.evidence(), folder.manifest().settings
    result, system = evidence.result, settings.get("system")
    own = {
        name
        for name, probe in result.probes.items()
        if not probe.builtin or (system and name == INSTRUCTIONS)
    }
    path = folder.path / LESSONS_FILE
    lessons = read_record(path, Lessons).lessons if path.exists() else []
    quoting = {
        "report.html": settings.get("text", True),
        "result.json": result.warnings or result != without_answers(result),
        "scores.parquet": any(item.pieces for item in evidence.items if item.probe in own),
        "generations.parquet": evidence.generations,
        "behaviour.parquet": any(reply.after for reply in evidence.replies),
        "run.json": system != hashed(system),
        LESSONS_FILE: any(
            one.rows or one.reading["system"] != hashed(one.reading["system"]) for one in lessons
        ),
    }
    return [name for name, quotes in quoting.items() if quotes]


def where_quoted(folder: RunFolder) -> str:
    if not (files := quoting_files(folder)):
        return "No file here quotes your text."
    cures = ["model/ does not"] * folder.model.is_dir() + ["--no-text leaves it out"] * (
        "report.html" in files
    )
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
    steering, repair = result.steering, result.repair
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
            "line": [lesson.model_copy(update={"data": "its own data"}) for lesson in result.line],
            "task": task and task.model_copy(update={"probe": numbered.get(task.probe, task.probe)}),
            "budget": budget and budget.model_copy(update={"reasons": list(filter(kept, budget.reasons))}),
            "steering": steering and steering.model_copy(update={"drift": renamed(steering.drift)}),
            "repair": repair and repair.model_copy(update={"probes": renamed(repair.probes)}),
            "faults": [
                fault.model_copy(update={"message": named.sub("a probe", fault.message)})
                for fault in result.faults
            ],
        }
    )
