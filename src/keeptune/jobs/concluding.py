"""After training: save the model, load it again, measure that, and finish the run folder."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keeptune import progress
from keeptune.errors import RunError
from keeptune.inputs.batch import Batch
from keeptune.jobs.measurement import Measurement
from keeptune.jobs.plan import Plan
from keeptune.jobs.serving import running_on_faults, serving_faults
from keeptune.jobs.tuning import Trained
from keeptune.measure.falls import Shares
from keeptune.models import k_adapter
from keeptune.models.adapters import changing_weights
from keeptune.models.export import save_model, stop_at
from keeptune.models.modes import evaluating
from keeptune.models.objectives import TokenObjective
from keeptune.models.sharding import collected
from keeptune.models.source import ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Evidence, Export, Fault, Result, StepLog, Training

# The largest gap in a log-probability that the order of sums can explain, by precision.
_RELOAD_TOLERANCE = {"fp32": 5e-3, "bf16": 0.5}


def conclude(
    plan: Plan,
    source: ModelSource,
    trained: Trained,
    measurement: Measurement,
    folder: RunFolder,
    tokenizer: Any,
    faults: Sequence[Fault] = (),
) -> Evidence:
    """Uses up `trained.model`: two models at once may not fit."""
    settings, objective = plan.settings, trained.objective
    model, trained.model = trained.model, None
    gc.collect()
    sample = objective.split(plan.batches(0))[0]
    expected = _log_probabilities(model, objective, sample)
    model = collected(model, changing_weights(model))
    _stop_at_end_of_turn(plan, model)
    progress.note("Saving the model, and loading it again to check it.")
    dtype = getattr(torch, settings.export_dtype) if settings.export_dtype else None
    beside = hasattr(model, k_adapter.NAME)
    save_model(model, tokenizer, folder.model, dtype, source if settings.adapter else None)
    del model
    gc.collect()

    # What is measured is what was saved, so a fault in the export shows in the figures.
    saved = ModelSource(folder.model, settings.trust_remote_code, tokenizer, base=source)
    reloaded = saved.load(plan.placement, plan.loaded_dtype)
    difference = float((_log_probabilities(reloaded, objective, sample) - expected).abs().max())
    faults = [*faults, *_export_faults(plan, saved.stored_dtype, difference, trained.lr)]
    own = measurement.translation(saved)
    after = measurement.read(reloaded, objective, "the tuned model", own)
    faults += serving_faults(source, saved, measurement, own, plan.warnings)
    faults += running_on_faults(trained.before, after)
    untemplated = plan.examples.corpus.conversations and not plan.language.encoder.template
    evidence = measurement.evidence(
        trained.before,
        after,
        faults,
        _training(plan, trained.log, trained.lr),
        command=folder.manifest().command,
        base=source.address,
        tuned=str(folder.model.absolute()),
        warnings=plan.warnings,
        steering=trained.steering,
        export=Export(
            labels=plan.language.encoder.labels,
            form="adapter" if settings.adapter else "k-adapter" if beside else "merged",
            dtype=saved.stored_dtype,
            reload_difference=difference,
            prompt_separator=settings.prompt_separator if untemplated else None,
        ),
    )
    curve = trained.curve.points(trained.before, after, len(trained.log)) if trained.log else []
    return evidence.model_copy(
        update={"result": _candid(evidence.result), "log": trained.log, "curve": curve}
    )


def _candid(result: Result) -> Result:
    """A run that was steered and still failed says so before anything else."""
    if not (result.steering and result.budget and result.budget.outcome == "over"):
        return result
    said = {"headline": f"The budget could not be met. {result.verdict.headline}"}
    # Lost conduct and a harmful fault fail any budget, and have their own cures.
    conduct = any(fall.of_conduct for fall in Shares.of(result).falls(result.probes))
    if not (conduct or any(fault.harmful for fault in result.faults)):
        said["advice"] = "Raise --budget, lower --lr, or give rows like the lost ones as --anchor-data."
    return result.model_copy(update={"verdict": result.verdict.model_copy(update=said)})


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


def _training(plan: Plan, log: list[StepLog], lr: float) -> Training:
    return Training(
        data=plan.examples.corpus.name,
        methods=plan.settings.method,
        lora=plan.lora,
        steps=len(log),
        batch_size=plan.batch_size,
        max_length=plan.max_length,
        lr=lr,
        seed=plan.settings.seed,
        rows=plan.examples.rows,
        tokens=sum(step.tokens for step in log),
        seconds=sum(step.seconds for step in log),
        device=plan.placement.device.type,
        precision=plan.precision + (", on a 4-bit base" if plan.settings.four_bit else ""),
    )
