"""Carrying out a plan: measure, train, export, reload, measure."""

import gc
import time
from typing import Any

import torch
from torch import Tensor

from keeptune import progress
from keeptune.errors import InputError, RunError
from keeptune.inputs.batch import Batch
from keeptune.inputs.examples import Batches
from keeptune.jobs.measurement import Curve, Measurement
from keeptune.jobs.plan import Plan
from keeptune.models import adapters
from keeptune.models.export import save_model, stop_at
from keeptune.models.modes import evaluating
from keeptune.models.objectives import CausalLM
from keeptune.models.source import ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Evidence, Export, Fault, StepLog, Training
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Method, Stage

# A training step's time over that of its forward pass.
_FULL_STEP, _LORA_STEP = 4.0, 2.9
# The largest gap in a log-probability that the order of sums can explain, by precision.
_RELOAD_TOLERANCE = {"fp32": 5e-3, "bf16": 0.5}


def carry_out(plan: Plan, source: ModelSource, methods: list[Method], folder: RunFolder) -> Evidence:
    settings = plan.settings
    # Weights about to be trained whole must not pass through bf16 on the way.
    loaded_dtype = None if plan.lora else torch.float32
    base = source.load(plan.placement, loaded_dtype, merge=True)
    objective = CausalLM(plan.placement, plan.micro_batch_tokens).fitted(base)
    model = adapters.trainable(base, plan.lora, settings.seed, _trainable_tokens(plan, base))
    if settings.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(f"{source.name} cannot recompute activations. Remove gradient_checkpointing.")
        model.activation_checkpointing_enable({"use_reentrant": False})
    reference = base if any(method.needs_reference for method in methods) else None
    batches = Batches(plan.examples, plan.batch_size, settings.seed)
    stage = Stage(plan.steps, settings.seed, objective, batches, reference, plan.language)
    for method in methods:
        model = method.prepare(model, stage)

    sample = objective.split(batches(0))[0]
    measurement = Measurement(plan.probes, plan.language.encoder, settings, source.context_length)
    curve = Curve(plan.probes, objective, plan.steps, plan.probe_tokens)
    _announce(plan, methods, _seconds_per_token(base, objective, sample), 2 * measurement.cost + curve.cost)
    before = measurement.read_base(source, base, objective)
    del base, reference

    optimisation = Optimisation(plan.lr, settings.warmup, settings.weight_decay, settings.max_grad_norm)
    log = train(model, stage, [*methods, curve], optimisation, folder.checkpoint, settings.checkpoint_every)
    trained = _log_probabilities(model, objective, sample)
    # Two models at once may not fit, and the stage and its methods hold the starting one.
    del stage, method
    methods.clear()
    gc.collect()
    _stop_at_end_of_turn(plan, model)
    progress.note("Saving the model, and loading it again to check it.")
    dtype = getattr(torch, settings.export_dtype) if settings.export_dtype else None
    save_model(model, source.tokenizer, folder.model, dtype, source.location if settings.adapter else None)
    del model
    gc.collect()

    # What is measured is what was saved, so a fault in the export shows in the figures.
    saved = ModelSource(folder.model, settings.trust_remote_code, base=source)
    reloaded = saved.load(plan.placement, loaded_dtype)
    difference = float((_log_probabilities(reloaded, objective, sample) - trained).abs().max())
    faults = _export_faults(plan, saved.stored_dtype, difference)
    after = measurement.read(reloaded, objective, "the tuned model")
    untemplated = plan.examples.corpus.conversations and not plan.language.encoder.template
    evidence = measurement.evidence(
        before,
        after,
        faults,
        _training(plan, log),
        command="tune",
        base=source.address,
        tuned=str(folder.model.absolute()),
        warnings=plan.warnings,
        export=Export(
            form="adapter" if settings.adapter else "merged",
            dtype=saved.stored_dtype,
            reload_difference=difference,
            prompt_separator=settings.prompt_separator if untemplated else None,
        ),
    )
    return evidence.model_copy(update={"log": log, "curve": curve.points(before, after, len(log))})


def _trainable_tokens(plan: Plan, base: Any) -> list[int]:
    """LoRA leaves the embeddings frozen, so it cannot teach a token that the model never learned."""
    tokenizer = plan.language.encoder.tokenizer
    vocabulary = tokenizer.get_vocab()
    if unknown := [name for name in plan.settings.trainable_tokens if name not in vocabulary]:
        raise InputError(
            f"trainable_tokens holds {unknown[0]!r}, which is no token. Spell it as the tokenizer does."
        )
    tokens = sorted({vocabulary[name] for name in plan.settings.trainable_tokens})
    if not plan.lora:
        return tokens
    untrained = set(adapters.untrained_tokens(base, plan.examples.corpus.vocabulary)) - set(tokens)
    if untrained:
        names = tokenizer.convert_ids_to_tokens(sorted(untrained))[:20]
        plan.warnings.add(
            f"The data has tokens that the model never learned, and LoRA cannot: {', '.join(names)}. "
            f"To train them, put trainable_tokens = {names} in --config, or use --lora 0."
        )
    return tokens


def _stop_at_end_of_turn(plan: Plan, model: Any) -> None:
    encoder = plan.language.encoder
    if plan.examples.corpus.conversations and stop_at(model, encoder.end_of_turn) and plan.settings.adapter:
        plan.warnings.add(
            f"Answers end with {encoder.decode(encoder.end_of_turn)}, where the base model does not stop, "
            f"and an adapter cannot change that. Generate with eos_token_id={encoder.end_of_turn[0]}."
        )


def _seconds_per_token(model: Any, objective: CausalLM, sample: Batch) -> float:
    started = time.monotonic()
    _log_probabilities(model, objective, sample)
    return (time.monotonic() - started) / int(sample.inputs["attention_mask"].sum())


def _announce(plan: Plan, methods: list[Method], seconds_per_token: float, measured_tokens: int) -> None:
    per_step = plan.language.tokens_per_step + sum(method.overhead() for method in methods)
    training = plan.steps * per_step * seconds_per_token * (_LORA_STEP if plan.lora else _FULL_STEP)
    stack = " + ".join(method.name for method in methods)
    trained = f"LoRA of rank {plan.lora}" if plan.lora else "full fine-tuning"
    measuring = f" and {progress.duration(measured_tokens * seconds_per_token)} of measuring"
    progress.note(
        f"Method: {stack}; {trained} on {plan.placement.device.type} in {plan.precision}.\n"
        f"{plan.steps:,} steps of {plan.batch_size} rows of up to {plan.max_length} tokens, "
        f"at rate {plan.lr:g}.\n"
        f"Estimated time: {progress.duration(training)} of training{measuring if measured_tokens else ''}."
    )


def _log_probabilities(model: Any, objective: CausalLM, sample: Batch) -> Tensor:
    with evaluating(model):
        return -objective.predict(model, sample).losses.cpu()


def _export_faults(plan: Plan, dtype: str, difference: float) -> list[Fault]:
    if difference <= _RELOAD_TOLERANCE[plan.precision]:
        return []
    gap = f"The saved model's log-probabilities differ from the trained one's by up to {difference:.3g}."
    if not difference < float("inf"):
        raise RunError(f"The trained model's loss is not finite. Run again with an --lr below {plan.lr:g}.")
    if dtype == "float32" and plan.precision == "fp32":
        raise RunError(
            f"{gap} The checkpoint is kept. The export is at fault; --lora 16 --adapter avoids it."
        )
    cure = 'Set export_dtype = "float32", or keep the adapter with --adapter.'
    return [Fault(kind="precision", message=f"{gap} Rounding to {dtype} erased part of the update. {cure}")]


def _training(plan: Plan, log: list[StepLog]) -> Training:
    return Training(
        data=plan.examples.corpus.name,
        methods=plan.settings.method,
        lora=plan.lora,
        steps=len(log),
        batch_size=plan.batch_size,
        max_length=plan.max_length,
        lr=plan.lr,
        seed=plan.settings.seed,
        rows=plan.examples.rows,
        tokens=sum(step.tokens for step in log),
        seconds=sum(step.seconds for step in log),
        device=plan.placement.device.type,
        precision=plan.precision,
    )
