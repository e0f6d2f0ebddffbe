"""After training: saving the model, measuring what was saved, and filling the run folder."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from keeptune import progress
from keeptune.errors import RunError
from keeptune.inputs.batch import Batch
from keeptune.inputs.system_prompt import default_system, with_default_system
from keeptune.jobs.tune.history import bring_rows_into
from keeptune.jobs.tune.inputs import Request
from keeptune.jobs.tune.plan import Plan
from keeptune.jobs.tune.training import Trained
from keeptune.measure.significance import AnswerMetrics
from keeptune.methods.observers import Logbook
from keeptune.models import files, k_adapter
from keeptune.models.adapters import changing_weights
from keeptune.models.export import save_model, stop_at
from keeptune.models.modes import evaluating
from keeptune.models.objectives import TokenObjective
from keeptune.models.sharding import collected
from keeptune.models.source import ModelSource
from keeptune.reporting.card import model_card
from keeptune.reporting.run import render_page
from keeptune.runs.atomic import write_text
from keeptune.runs.checksums import contents_of, require_intact
from keeptune.runs.folder import RunFolder
from keeptune.runs.paths import Paths
from keeptune.runs.records import Export, Fault, Result, RunData, StepLog, Training
from keeptune.setup.measurement import ModelOutputs
from keeptune.setup.serving import running_on_faults, serving_faults
from keeptune.setup.sources import ProbeFile

# The largest gap in a log-probability that the order of sums can explain, by precision.
_RELOAD_TOLERANCE = {"fp32": 5e-3, "bf16": 0.5}


@dataclass
class Exported:
    source: ModelSource
    model: Any  # as loaded from there
    record: Export
    faults: list[Fault]


def export_model(plan: Plan, trained: Trained, folder: RunFolder, tokenizer: Any) -> Exported:
    """Frees `trained.model`: two models at once may not fit."""
    settings, objective, encoder = plan.settings, trained.objective, plan.language.encoder
    model, trained.model = trained.model, None
    gc.collect()
    sample = objective.split(plan.batches(0))[0]
    expected = _log_probabilities(model, objective, sample)
    model = collected(model, changing_weights(model))
    _stop_at_end_of_turn(plan, model)
    progress.note("Saving the model, and loading it again to check it.")
    dtype = getattr(torch, settings.export_dtype) if settings.export_dtype else None
    beside = hasattr(model, k_adapter.NAME)
    system = _system_to_ship(plan)
    shipped = with_default_system(tokenizer, system)
    with plan.placement.whole_model():
        save_model(model, shipped, folder.model, dtype, plan.base if settings.adapter else None)
    del model
    gc.collect()

    saved = ModelSource(folder.model, settings.trust_remote_code, tokenizer, base=plan.base)
    reloaded = saved.load(plan.placement, plan.loaded_dtype)
    difference = float((_log_probabilities(reloaded, objective, sample) - expected).abs().max())
    untemplated = plan.examples.corpus.conversations and not encoder.template
    record = Export(
        labels=encoder.labels,
        loader=saved.loader,
        has_system=bool(system or default_system(shipped)),
        form="adapter" if settings.adapter else "k-adapter" if beside else "merged",
        dtype=saved.stored_dtype,
        reload_difference=difference,
        prompt_separator=settings.prompt_separator if untemplated else None,
    )
    return Exported(saved, reloaded, record, _export_faults(plan, saved.stored_dtype, difference, trained.lr))


def _system_to_ship(plan: Plan) -> str | None:
    settings = plan.settings
    if settings.system and not settings.text:
        plan.warnings.add(
            "--no-text keeps the system prompt out of the model. Send it with each request, or ship it with "
            "`keeptune export --system`."
        )
    elif settings.system:
        where = "as its chat template's default" if plan.language.encoder.template else "in its card"
        progress.note(f"The system prompt ships with the model: {where}.")
    return settings.system if settings.text else ""


def _stop_at_end_of_turn(plan: Plan, model: Any) -> None:
    encoder = plan.language.encoder
    if plan.examples.corpus.conversations and stop_at(model, encoder.end_of_turn) and plan.settings.adapter:
        plan.warnings.add(
            f"Answers end with {encoder.decode(encoder.end_of_turn)}, where the base model does not stop, "
            f"and an adapter cannot change that. Generate with eos_token_id={encoder.end_of_turn[0]}."
        )


def _log_probabilities(model: Any, objective: TokenObjective, sample: Batch) -> Tensor:
    with evaluating(model):
        return -objective.predict(model, sample).losses.cpu()


def _export_faults(plan: Plan, dtype: str, difference: float, lr: float) -> list[Fault]:
    if difference <= _RELOAD_TOLERANCE[plan.precision]:
        return []
    gap = f"The saved model's log-probabilities differ from the trained one's by up to {difference:.3g}."
    if not difference < float("inf"):
        raise RunError(f"The trained model's loss is not finite. Run again with an --lr below {lr:g}.")
    if dtype == "float32" and plan.precision == "fp32":
        raise RunError(
            f"{gap} The checkpoint is kept. The export is at fault; --lora 16 --adapter avoids it."
        )
    cure = 'Set export_dtype = "float32", or keep the adapter with --adapter.'
    return [Fault(kind="precision", message=f"{gap} Rounding to {dtype} erased part of the update. {cure}")]


def measure_run(
    plan: Plan, trained: Trained, exported: Exported, folder: RunFolder, before: ModelOutputs | None = None
) -> RunData:
    """Frees `exported.model`. What is measured is what was saved, so a fault in the export shows."""
    measurement, objective = plan.measurement, trained.objective
    translation = measurement.translation(exported.source)
    after = measurement.read(exported.model, objective, "the tuned model", translation)
    line = plan.history.scored(plan.earlier_tasks, exported.model, objective, plan.language.encoder)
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
    data = measurement.run_data(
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
        line=line,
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
    # Lost behaviour and a harmful fault fail any budget, and have their own cures.
    behaviour = any(fall.behavioural for fall in AnswerMetrics.of(result).regressions(result.probes))
    if not (behaviour or any(fault.harmful for fault in result.faults)):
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
        beta=plan.beta,
        sft_weight=plan.settings.sft_weight,
        tokens=sum(step.tokens for step in log),
        seconds=sum(step.seconds for step in log),
        device=plan.placement.device.type,
        precision=plan.precision + (", on a 4-bit base" if plan.settings.four_bit else ""),
    )


def write_results(request: Request, plan: Plan, data: RunData, logbook: Logbook) -> None:
    folder, inputs, whole = request.folder, request.inputs, data.result
    logbook.write({f"{one.role}/{name}": one.change for name, one in whole.probes.items()}, len(data.log))
    data = data.model_copy(update={"result": Paths([*request.names, whole.tuned]).out_of(whole)})
    line = plan.history.save(folder, data, inputs, plan.examples, plan.probes, plan.settings.keep_rows)
    # Only by its whole path can the card tell a local base from one on the hub.
    unnamed = [file.name for file in inputs.probes if _unnamed(file)]
    system = plan.settings.system if plan.settings.text else None
    card = model_card(whole.model_copy(update=line), unnamed, system)
    files.public_name(plan.base.address, plan.base.digest)  # the cache remembers where a local base is
    write_text(folder.model / "README.md", card)
    data = data.model_copy(update={"result": data.result.model_copy(update=line)})
    folder.finish(data, render_page(data, text=plan.settings.text))


def _unnamed(file: ProbeFile) -> bool:
    """The user gave it no name, so it has its file's."""
    return Path(file.reader.name).absolute().name.lstrip(".").startswith(file.name.rpartition("/")[2])


def finished_result(request: Request) -> Result:
    folder, settings = request.folder, request.settings
    result = folder.run_data().result
    require_intact(folder.model)
    if not contents_of(folder.model).files:  # with no checksums, it must at least have its files
        _ = ModelSource(folder.model, settings.trust_remote_code, base=request.inputs.model).digest
    if settings.keep_rows:
        bring_rows_into(folder)
    progress.note(f"{folder.path} holds this run, finished. Nothing is trained again.")
    return result
