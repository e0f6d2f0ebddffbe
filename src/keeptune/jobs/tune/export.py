"""Saving a trained model, and loading it again to see that nothing was lost."""

import gc
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from keeptune import progress
from keeptune.errors import RunError
from keeptune.inputs.batch import Batch
from keeptune.jobs.tune.plan import Plan
from keeptune.jobs.tune.training import Trained
from keeptune.models import k_adapter
from keeptune.models.adapters import changing_weights
from keeptune.models.export import save_model, stop_at
from keeptune.models.modes import evaluating
from keeptune.models.objectives import TokenObjective
from keeptune.models.sharding import collected
from keeptune.models.source import ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Export, Fault

# The largest gap in a log-probability that the order of sums can explain, by precision.
_RELOAD_TOLERANCE = {"fp32": 5e-3, "bf16": 0.5}


@dataclass
class Exported:
    source: ModelSource
    model: Any  # as loaded from there
    record: Export
    faults: list[Fault]


def export_model(plan: Plan, trained: Trained, folder: RunFolder, tokenizer: Any) -> Exported:
    """Uses up `trained.model`: two models at once may not fit."""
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
    save_model(model, tokenizer, folder.model, dtype, plan.base if settings.adapter else None)
    del model
    gc.collect()

    saved = ModelSource(folder.model, settings.trust_remote_code, tokenizer, base=plan.base)
    reloaded = saved.load(plan.placement, plan.loaded_dtype)
    difference = float((_log_probabilities(reloaded, objective, sample) - expected).abs().max())
    untemplated = plan.examples.corpus.conversations and not encoder.template
    record = Export(
        labels=encoder.labels,
        form="adapter" if settings.adapter else "k-adapter" if beside else "merged",
        dtype=saved.stored_dtype,
        reload_difference=difference,
        prompt_separator=settings.prompt_separator if untemplated else None,
    )
    return Exported(saved, reloaded, record, _export_faults(plan, saved.stored_dtype, difference, trained.lr))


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
