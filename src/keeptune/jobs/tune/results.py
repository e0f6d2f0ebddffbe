"""Measuring a run's two models, and filling its folder, with the user's rows and paths left out."""

import gc
from pathlib import Path

from keeptune import progress
from keeptune.jobs.tune.export import Exported
from keeptune.jobs.tune.history import bring_rows_into
from keeptune.jobs.tune.inputs import Request
from keeptune.jobs.tune.plan import Plan
from keeptune.jobs.tune.training import Trained
from keeptune.measure.falls import Shares
from keeptune.methods.logbook import Logbook
from keeptune.models.source import ModelSource
from keeptune.reporting.card import model_card
from keeptune.reporting.page import render_page
from keeptune.runs.atomic import write_text
from keeptune.runs.checksums import contents_of, require_intact
from keeptune.runs.folder import RunFolder
from keeptune.runs.lessons import save_lessons
from keeptune.runs.paths import Paths
from keeptune.runs.records import Result, RunData, StepLog, Training
from keeptune.setup.measurement import Reading
from keeptune.setup.serving import running_on_faults, serving_faults
from keeptune.setup.sources import ProbeFile


def measure_run(
    plan: Plan, trained: Trained, exported: Exported, folder: RunFolder, before: Reading | None = None
) -> RunData:
    """Uses up `exported.model`. What is measured is what was saved, so a fault in the export shows."""
    measurement, objective = plan.measurement, trained.objective
    translation = measurement.translation(exported.source)
    after = measurement.read(exported.model, objective, "the tuned model", translation)
    exported.model = None
    gc.collect()
    if before is None and measurement.cost:
        base = plan.base.load(plan.placement, plan.loaded_dtype, merge=True)
        before = measurement.read_base(plan.base, base, objective)
    before = before or after  # both are empty
    faults = [
        *exported.faults,
        *serving_faults(plan.base, exported.source, measurement, translation, plan.warnings),
        *running_on_faults(before, after),
    ]
    data = measurement.evidence(
        before,
        after,
        faults,
        _training(plan, trained.log, trained.lr),
        command=folder.manifest().command,
        base=plan.base.address,
        tuned=str(folder.model.absolute()),
        warnings=plan.warnings,
        steering=trained.steering,
        export=exported.record,
    )
    curve = trained.curve.points(before, after, len(trained.log)) if trained.log else []
    return data.model_copy(
        update={"result": _with_missed_budget(data.result), "log": trained.log, "curve": curve}
    )


def _with_missed_budget(result: Result) -> Result:
    """A run that was steered and still failed says so before anything else."""
    if not (result.steering and result.budget and result.budget.outcome == "over"):
        return result
    said = {"headline": f"The budget could not be met. {result.verdict.headline}"}
    # Lost conduct and a harmful fault fail any budget, and have their own cures.
    conduct = any(fall.of_conduct for fall in Shares.of(result).falls(result.probes))
    if not (conduct or any(fault.harmful for fault in result.faults)):
        said["advice"] = "Raise --budget, lower --lr, or give rows like the lost ones as --anchor-data."
    return result.model_copy(update={"verdict": result.verdict.model_copy(update=said)})


def _training(plan: Plan, log: list[StepLog], lr: float) -> Training:
    epochs, rows_read = len(log) / plan.batches.steps_per_epoch, plan.examples.rows
    if epochs < 1:
        rows_read = len({row for step in range(len(log)) for row in plan.batches(step).row_ids.tolist()})
    return Training(
        data=plan.examples.corpus.name,
        methods=plan.settings.method,
        lora=plan.lora,
        steps=len(log),
        epochs=epochs,
        batch_size=plan.batch_size,
        max_length=plan.max_length,
        lr=lr,
        seed=plan.settings.seed,
        rows=plan.examples.rows,
        rows_read=rows_read,
        tokens=sum(step.tokens for step in log),
        seconds=sum(step.seconds for step in log),
        device=plan.placement.device.type,
        precision=plan.precision + (", on a 4-bit base" if plan.settings.four_bit else ""),
    )


def write_results(request: Request, plan: Plan, data: RunData, logbook: Logbook) -> None:
    folder, inputs, whole = request.folder, request.inputs, data.result
    logbook.write({f"{one.role}/{name}": one.change for name, one in whole.probes.items()}, len(data.log))
    data = data.model_copy(update={"result": Paths([*request.names, whole.tuned]).out_of(whole)})
    lineage = plan.lineage.extended(folder.manifest(), data, inputs, plan.examples, plan.probes)
    save_lessons(folder, lineage.lessons, plan.settings.keep_rows)
    line = {"line": lineage.line()}
    # Only by its whole path can the card tell a local base from one on the hub.
    card = model_card(whole.model_copy(update=line), [file.name for file in inputs.probes if _unnamed(file)])
    write_text(folder.model / "README.md", card)
    data = data.model_copy(update={"result": data.result.model_copy(update=line)})
    folder.finish(data, render_page(data, text=plan.settings.text))


def _unnamed(file: ProbeFile) -> bool:
    """The user gave it no name, so it has its file's."""
    return Path(file.reader.name).absolute().name.lstrip(".").startswith(file.name.rpartition("/")[2])


def finished_result(request: Request) -> Result:
    folder, settings = request.folder, request.settings
    result = folder.evidence().result
    require_intact(folder.model)
    if not contents_of(folder.model).files:  # with no checksums, it must at least have its files
        _ = ModelSource(folder.model, settings.trust_remote_code, base=request.inputs.model).digest
    if settings.keep_rows:
        bring_rows_into(folder)
    progress.note(f"{folder.path} holds this run, finished. Nothing is trained again.")
    return result
