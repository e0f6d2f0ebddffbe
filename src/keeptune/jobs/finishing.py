"""Filling a trained run's folder, with the user's training rows and paths left out."""

from pathlib import Path

from keeptune.jobs.opened import Inputs
from keeptune.jobs.plan import Plan
from keeptune.jobs.sources import ProbeFile
from keeptune.reporting.card import model_card
from keeptune.reporting.page import render_page
from keeptune.runs.atomic import write_text
from keeptune.runs.folder import RunFolder
from keeptune.runs.lessons import save_lessons
from keeptune.runs.paths import Paths
from keeptune.runs.records import Evidence, Training


def finish(plan: Plan, inputs: Inputs, evidence: Evidence, folder: RunFolder, paths: Paths) -> None:
    assert evidence.result.training
    whole = evidence.result.model_copy(update={"training": _with_rows_read(plan, evidence.result.training)})
    evidence = evidence.model_copy(update={"result": paths.out_of(whole)})
    lineage = plan.lineage.extended(folder.manifest(), evidence, inputs, plan.examples, plan.probes)
    save_lessons(folder, lineage.lessons, plan.settings.keep_rows)
    line = {"line": lineage.line()}
    # Only by its whole path can the card tell a local base from one on the hub.
    card = model_card(whole.model_copy(update=line), [file.name for file in inputs.probes if _unnamed(file)])
    write_text(folder.model / "README.md", card)
    evidence = evidence.model_copy(update={"result": evidence.result.model_copy(update=line)})
    folder.finish(evidence, render_page(evidence, text=plan.settings.text))


def _with_rows_read(plan: Plan, training: Training) -> Training:
    epochs, read = training.steps / plan.batches.steps_per_epoch, training.rows
    if epochs < 1:
        read = len({row for step in range(training.steps) for row in plan.batches(step).row_ids.tolist()})
    return training.model_copy(update={"epochs": epochs, "rows_read": read})


def _unnamed(file: ProbeFile) -> bool:
    """The user gave it no name, so it has its file's."""
    return Path(file.reader.name).absolute().name.lstrip(".").startswith(file.name.rpartition("/")[2])
