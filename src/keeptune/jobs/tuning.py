"""Carrying out a plan, up to the end of training."""

import copy
import time
from dataclasses import dataclass, replace
from typing import Any

from keeptune import processes, progress
from keeptune.errors import InputError, listed
from keeptune.inputs.likeness import exchange
from keeptune.jobs import defaults
from keeptune.jobs.curve import Curve
from keeptune.jobs.encoding import objective_for
from keeptune.jobs.measurement import Measurement, Reading
from keeptune.jobs.plan import Plan
from keeptune.jobs.rate import checked_rate
from keeptune.measure.steering import Conduct, Gauge
from keeptune.methods.budget import BudgetKeeper
from keeptune.methods.new_labels import NewLabels
from keeptune.methods.plateau import Plateau
from keeptune.models import adapters
from keeptune.models.modes import evaluating
from keeptune.models.objectives import TokenObjective
from keeptune.models.source import ModelSource
from keeptune.reporting import formats
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Steering, StepLog
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Method, Stage
from keeptune.train.stack import prepare_stack

# A training step's time over that of its forward pass.
_FULL_STEP, _LORA_STEP = 4.0, 2.9
_PATIENT_SECONDS = 900


@dataclass
class Trained:
    """A model with its stage behind it. Nothing here holds the starting model, so that can be freed."""

    model: Any
    objective: TokenObjective
    before: Reading
    log: list[StepLog]
    curve: Curve
    steering: Steering | None
    lr: float


def load_base(plan: Plan, source: ModelSource) -> tuple[Any, TokenObjective]:
    base = source.load(plan.placement, plan.loaded_dtype, merge=True)
    return base, objective_for(plan.language.encoder, plan.placement, plan.micro_batch_tokens).fitted(base)


def tune_base(
    plan: Plan, source: ModelSource, methods: list[Method], measurement: Measurement, folder: RunFolder
) -> Trained:
    base, objective = load_base(plan, source)
    model = trainable(plan, base, source.name)
    # Prepared methods hold the starting model, and the caller's must not.
    methods = [copy.copy(method) for method in methods]
    stage = stage_of(plan, objective, base, methods)
    if plan.steering:
        methods.append(budget_keeper(plan, gauge_of(plan, objective, base, measurement), methods))
    if source.labels and len(source.labels) > source.config.num_labels:
        methods.append(NewLabels(source.config.num_labels, len(source.labels), plan.lr))
    if plan.stops_early:
        methods.insert(0, Plateau())
    model = prepare_stack(model, stage, methods, plan.placement)
    plan = with_checked_rate(plan, model, stage, folder)
    announce(plan, methods, base, stage, measurement)
    before = measurement.read_base(source, base, objective)
    del base
    return run_stage(plan, model, stage, methods, before, folder)


def trainable(plan: Plan, start: Any, name: str) -> Any:
    model = adapters.trainable(start, plan.lora, plan.settings.seed, _trainable_tokens(plan, start))
    if plan.gradient_checkpointing and model.supports_gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    elif plan.settings.gradient_checkpointing:
        raise InputError(f"{name} cannot recompute activations. Remove gradient_checkpointing.")
    return model


def with_checked_rate(plan: Plan, model: Any, stage: Stage, folder: RunFolder) -> Plan:
    if plan.lr_settled:
        return plan
    lr = checked_rate(model, stage, plan.lr)
    # A model that overshoots at the usual rate would be wrecked by a higher one.
    if lr == plan.lr and 2 * plan.examples.corpus.conversations > len(plan.examples.corpus):
        lr = defaults.hurried(lr, plan.steps)
    folder.settle(lr=lr)
    return replace(plan, lr=lr, lr_settled=True)


def stage_of(plan: Plan, objective: TokenObjective, base: Any, methods: list[Method]) -> Stage:
    reference = base if plan.steering or any(method.needs_reference for method in methods) else None
    return Stage(
        plan.steps,
        plan.settings.seed,
        objective,
        plan.batches,
        reference,
        plan.language,
        tuple(methods),
        steps_per_epoch=plan.batches.steps_per_epoch,
    )


def gauge_of(plan: Plan, objective: TokenObjective, base: Any, measurement: Measurement) -> Gauge:
    encoder, conduct = plan.language.encoder, None
    if encoder.template and plan.settings.behaviour:
        job = [found for row in measurement.taught if (found := exchange(row, encoder))]
        conduct = Conduct(encoder, plan.language.context_length, job, objective, base)
    return Gauge(plan.steering, objective, base, conduct)


def budget_keeper(plan: Plan, gauge: Gauge, methods: list[Method], drift: float = 0.0) -> BudgetKeeper:
    assert plan.settings.budget is not None
    rates = [_optimisation(plan).rate(step, plan.steps) for step in range(plan.steps)]
    steered = [method for method in methods if method.steerable]
    return BudgetKeeper(plan.settings.budget, gauge, steered, rates, drift)


def _optimisation(plan: Plan) -> Optimisation:
    settings = plan.settings
    return Optimisation(plan.lr, settings.warmup, settings.weight_decay, settings.max_grad_norm)


def run_stage(
    plan: Plan, model: Any, stage: Stage, methods: list[Method], before: Reading, folder: RunFolder
) -> Trained:
    """`methods` are prepared."""
    settings, objective = plan.settings, stage.objective
    assert isinstance(objective, TokenObjective)
    curve = Curve(plan.probes, objective, plan.steps, plan.probe_tokens)
    optimisation = _optimisation(plan)
    log = train(
        model,
        stage,
        [*methods, curve, plan.logbook],
        optimisation,
        folder.checkpoint,
        settings.checkpoint_every,
    )
    steering = next((method.outcome for method in methods if isinstance(method, BudgetKeeper)), None)
    return Trained(model, objective, before, log, curve, steering, plan.lr)


def announce(plan: Plan, methods: list[Method], base: Any, stage: Stage, measurement: Measurement) -> None:
    objective = stage.objective
    assert isinstance(objective, TokenObjective)
    sample, started = objective.split(stage.batches(0))[0], time.monotonic()
    with evaluating(base):
        objective.predict(base, sample).losses.cpu()
    seconds_per_token = (
        (time.monotonic() - started) / int(sample.inputs["attention_mask"].sum()) / processes.count()
    )
    measured = 2 * measurement.cost + Curve(plan.probes, objective, plan.steps, plan.probe_tokens).cost
    per_step = plan.language.tokens_per_step + sum(method.overhead() for method in methods)
    training = plan.steps * per_step * seconds_per_token * (_LORA_STEP if plan.lora else _FULL_STEP)
    stack = " + ".join(method.name for method in methods if not isinstance(method, Plateau))
    trained = f"LoRA of rank {plan.lora}" if plan.lora else "full fine-tuning"
    if (count := processes.count()) > 1:
        trained += f" by {count} processes ({'FSDP' if plan.placement.fsdp else 'DDP'})"
    measuring = f" and {progress.duration(measured * seconds_per_token)} of measuring"
    progress.note(
        f"Method: {stack}; {trained} on {plan.placement.device.type} in {plan.precision}.\n"
        f"{'Up to ' * plan.stops_early}{formats.count(plan.steps, 'step')} "
        f"of {formats.count(plan.batch_size, 'row')} "
        f"of up to {plan.max_length} tokens, at rate {plan.lr:g}.\n"
        f"Estimated time: {progress.duration(training)} of training{measuring if measured else ''}."
    )
    if training > 2 * _PATIENT_SECONDS and not (plan.settings.steps or plan.settings.epochs):
        steps = max(1, round(plan.steps * _PATIENT_SECONDS / training))
        share = min(1.0, steps / plan.batches.steps_per_epoch)
        progress.note(
            f"For a shorter run, --steps {steps} takes about {progress.duration(_PATIENT_SECONDS)} "
            f"and reads {share:.0%} of the rows."
        )


def _trainable_tokens(plan: Plan, base: Any) -> list[int]:
    """LoRA leaves the embeddings frozen, so it cannot teach a token that the model never learned."""
    tokenizer = plan.language.encoder.tokenizer
    vocabulary = tokenizer.get_vocab()
    if unknown := [name for name in plan.settings.trainable_tokens if name not in vocabulary]:
        raise InputError(
            f"trainable_tokens holds {unknown[0]!r}, which is no token. Spell it as the tokenizer does."
        )
    tokens = sorted({vocabulary[name] for name in plan.settings.trainable_tokens})
    if not (plan.lora and plan.finds_new_tokens):
        return tokens
    if untrained := set(adapters.untrained_tokens(base, plan.examples.corpus.vocabulary)) - set(tokens):
        names = listed(tokenizer.convert_ids_to_tokens(sorted(untrained)))
        progress.note(f"The model never learned {names}, so their embeddings are trained beside LoRA.")
    return sorted({*tokens, *untrained})
