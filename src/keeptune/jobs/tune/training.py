"""Carrying out a plan, up to the end of training."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from torch import Tensor

from keeptune import progress
from keeptune.errors import InputError, listed
from keeptune.inputs.batch import Batch
from keeptune.inputs.similarity import exchange
from keeptune.jobs.tune.estimate import announce
from keeptune.jobs.tune.learning_rate import NewLabels, checked_lr
from keeptune.jobs.tune.original import INSTEAD, load_original
from keeptune.jobs.tune.plan import Plan
from keeptune.jobs.tune.refit import with_room_for_logits
from keeptune.measure.answers import after_reasoning
from keeptune.measure.steering import BehaviourDrift, DriftEval
from keeptune.measure.task_score import choose_metric
from keeptune.methods.anchor import Anchor
from keeptune.methods.anchor.teacher import from_teacher
from keeptune.methods.budget import BudgetKeeper
from keeptune.methods.observers import Logbook, Plateau
from keeptune.models import adapters
from keeptune.models.dpo import DPO
from keeptune.models.modes import offload, recompute_activations
from keeptune.models.objectives import CausalLM, TokenObjective
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Steering, StepLog
from keeptune.setup.defaults import large_batch_factor, raised_lr, short_run_lr
from keeptune.setup.measurement import Curve
from keeptune.setup.rows import objective_for
from keeptune.train.loop import Decay, Optimisation, train
from keeptune.train.method import Method, Stage, Teacher, prepare_stage

_STEPS_SCORED_AT_ONCE = 16
_FEW_LABELS = 20
_DIVERGED = 3.0  # nats; rows differ by less


@dataclass
class Trained:
    """A trained model. Nothing here holds the starting model, so that can be freed."""

    model: Any
    objective: TokenObjective
    log: list[StepLog]
    curve: Curve
    steering: Steering | None
    lr: float


def train_model(plan: Plan, folder: RunFolder, logbook: Logbook, *observers: Method) -> Trained:
    base, objective = load_base(plan)
    # Prepared methods hold the starting model, and the plan's must not.
    methods = [copy.copy(method) for method in plan.methods]
    if plan.steering:
        methods.append(budget_keeper(plan, drift_eval(plan, objective, base), methods))
    if (labels := plan.base.labels) and len(labels) > plan.base.config.num_labels:
        methods.append(NewLabels(plan.base.config.num_labels, len(labels), plan.lr))
    if plan.stops_early:
        methods.insert(0, Plateau())
    model = trainable(plan, base, folder)
    objective = with_room_for_logits(plan, objective, model, folder)
    stage = replace(stage_of(plan, objective), original=_original(plan, folder))
    model, stage = prepare_stage(model, stage, methods, base, plan.placement)
    if unreached := adapters.unreached(model):
        plan.warnings.add(unreached)
    lr = settled_lr(plan, model, stage, folder)
    announce(plan, stage, base, lr)
    score_reference(stage, base)
    if plan.offloads and stage.reference:
        offload(base)
    del base
    return run_stage(plan, model, stage, lr, folder, logbook, *observers)


def _original(plan: Plan, folder: RunFolder) -> Teacher | None:
    """A budget is judged against the starting model, so a run that is steered is held to that."""
    anchored = any(isinstance(method, Anchor) and method.settings.strength for method in plan.methods)
    if not (plan.history.stages and anchored) or plan.steering:
        return None
    original, teacher = plan.history.original, None
    # A resumed run keeps the teacher that it began with.
    began_with_it = folder.manifest().settings.get("held_to_original")
    if original and began_with_it is False:
        plan.warnings.add(f"This run began without the original model, {INSTEAD}.")
    elif original:
        tokens = max(plan.micro_batch_tokens, plan.longest_pass)
        teacher = load_original(original, plan.base, plan.memory, tokens, plan.warnings)
    if began_with_it and not teacher:
        raise InputError(
            f"{folder.path} was held to the model that the first stage started from, and cannot resume "
            "without it. Restore what the warning above names, or start again with a new --out."
        )
    folder.store_settings(held_to_original=bool(teacher))
    return teacher


def load_base(plan: Plan) -> tuple[Any, TokenObjective]:
    base = plan.base.load(plan.placement, plan.loaded_dtype, merge=True)
    objective = objective_for(plan.language.encoder, plan.placement, plan.micro_batch_tokens).fitted(base)
    if isinstance(objective, CausalLM):
        objective = replace(objective, prefix_tokens=plan.prefix_tokens)
    if plan.beta:
        objective = DPO(**vars(objective), beta=plan.beta, sft_weight=plan.settings.sft_weight)
    return base, objective


def score_reference(stage: Stage, base: Any) -> None:
    """Give DPO the starting model's margin on every pair that the stage reads, so that no step runs it.

    They are cached in blocks, which a resumed run and the arms of a sweep find again.
    """
    if not isinstance(objective := stage.objective, DPO):
        return

    def margins(batches: list[Batch]) -> list[Tensor]:
        return [objective.margins(base, batch) for batch in batches]

    steps = range(min(stage.steps, stage.steps_per_epoch or stage.steps))
    with progress.bar("Scoring the pairs with the starting model", len(steps)) as advance:
        for first in steps[::_STEPS_SCORED_AT_ONCE]:
            batches = [*map(stage.batches, steps[first : first + _STEPS_SCORED_AT_ONCE])]
            key = ["margins", [batch.examples() for batch in batches]]
            scored = from_teacher(replace(stage, reference=base), key, partial(margins, batches))
            for batch, found in zip(batches, scored, strict=True):
                objective.reference.update(zip(batch.row_ids[::2].tolist(), found.tolist(), strict=True))
            advance(len(batches))


def trainable(plan: Plan, start: Any, folder: RunFolder) -> Any:
    tokens, options = _trainable_tokens(plan, start), plan.memory.lora_options
    model = adapters.trainable(
        start, plan.lora, plan.settings.seed, tokens, checkpoint=folder.checkpoint, **options
    )
    if plan.gradient_checkpointing and model.supports_gradient_checkpointing:
        recompute_activations(model)
    elif plan.settings.gradient_checkpointing:
        raise InputError(f"{plan.base.name} cannot recompute activations. Remove gradient_checkpointing.")
    return model


def settled_lr(plan: Plan, model: Any, stage: Stage, folder: RunFolder) -> float:
    if plan.lr_settled:
        return plan.lr
    answers = [] if plan.beta else _answers(plan)
    has_labels = 0 < len(set(answers)) <= min(_FEW_LABELS, len(answers) / 2)
    lr = checked_lr(model, stage, plan.lr, has_labels)
    # A base model that overshoots would be wrecked by a higher learning rate. A chat model overshoots on
    # its first step because that one teaches the answers' whole form, and it then needs the higher one too.
    if (lr == plan.lr or plan.language.encoder.template) and not plan.beta:
        factors = [1.0, *(method.lr_factor for method in plan.methods)]
        # Free text is close to what a chat model writes already, and a higher learning rate only harms it.
        if answers and choose_metric(answers) == "exact":
            lr = short_run_lr(lr, plan.steps, plan.lora)
            if not plan.lora:
                factors.append(large_batch_factor(plan.steps, min(plan.batch_size, len(plan.examples))))
        lr = raised_lr(lr, max(factors))
    folder.store_settings(lr=lr)
    return lr


def _answers(plan: Plan) -> list[str]:
    """Those of the taught rows, or none if most rows are documents."""
    rows = plan.measurement.taught
    answers = [after_reasoning(one.answer) for row in rows if (one := exchange(row, plan.language.encoder))]
    return answers if 2 * len(answers) > len(rows) else []


def stage_of(plan: Plan, objective: TokenObjective) -> Stage:
    return Stage(
        plan.steps,
        plan.settings.seed,
        objective,
        plan.batches,
        language=plan.language,
        steps_per_epoch=plan.batches.steps_per_epoch,
    )


def drift_eval(plan: Plan, objective: TokenObjective, base: Any) -> DriftEval:
    encoder, behaviour = plan.language.encoder, None
    if encoder.template and plan.settings.behaviour:
        job = [found for row in plan.measurement.taught if (found := exchange(row, encoder))]
        behaviour = BehaviourDrift(encoder, plan.language.context_length, job, objective, base)
    return DriftEval(plan.steering, objective, base, behaviour)


def budget_keeper(plan: Plan, drift: DriftEval, methods: list[Method], start: float = 0.0) -> BudgetKeeper:
    assert plan.settings.budget is not None
    rates = [_optimisation(plan, plan.lr).lr_at(step, plan.steps) for step in range(plan.steps)]
    steered = [method for method in methods if method.steerable]
    return BudgetKeeper(plan.settings.budget, drift, steered, rates, start)


def _optimisation(plan: Plan, lr: float) -> Optimisation:
    settings = plan.settings
    decay: Decay = "none" if settings.lr_scheduler == "constant" else settings.lr_scheduler
    return Optimisation(lr, settings.warmup, settings.weight_decay, settings.max_grad_norm, decay)


def run_stage(
    plan: Plan, model: Any, stage: Stage, lr: float, folder: RunFolder, logbook: Logbook, *observers: Method
) -> Trained:
    objective = stage.objective
    assert isinstance(objective, TokenObjective)
    curve = Curve(plan.probes, objective, plan.steps, plan.probe_tokens)
    methods = [*stage.methods, curve, logbook, *observers]
    log = train(
        model, stage, methods, _optimisation(plan, lr), folder.checkpoint, plan.settings.checkpoint_every
    )
    if _has_diverged(log):
        plan.warnings.add(
            "The training loss ended far above where it began, so the model is probably broken. "
            f"Run again with an --lr below {lr:g}."
        )
    steering = next((method.outcome for method in methods if isinstance(method, BudgetKeeper)), None)
    return Trained(model, objective, log, curve, steering, lr)


def _has_diverged(log: list[StepLog]) -> bool:
    """The loop stops at a loss that is not finite, but one may also settle at that of guessing."""
    losses = [step.loss for step in log if step.tokens]
    return bool(losses) and fmean(losses[3 * len(losses) // 4 :]) > losses[0] + _DIVERGED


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
