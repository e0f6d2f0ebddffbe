"""Saying what a run will do, and how long the rest of its command will take.

Work is counted in tokens that the model reads and predicts from, and a timed pass turns those into seconds.
"""

import timeit
from statistics import fmean
from typing import Any

from keeptune import processes, progress
from keeptune.inputs.batch import Batch
from keeptune.jobs.tune.plan import Plan
from keeptune.methods.observers import Plateau
from keeptune.models import tree
from keeptune.models.modes import evaluating
from keeptune.models.objectives import CausalLM, TokenObjective
from keeptune.reporting.formats import count
from keeptune.setup.measurement import Curve
from keeptune.train.method import Stage

_FULL_STEP, _LORA_STEP = 3.2, 2.6  # training on a token, over reading it
_OPTIMISER_STEP, _SAVING = 200, 1500  # in tokens, where all weights are trained; saving has the reloads too
_STEPS_SURVEYED = 8
_PATIENT_SECONDS = 900


def announce(plan: Plan, stage: Stage, base: Any, lr: float) -> None:
    objective, measurement = stage.objective, plan.measurement
    assert isinstance(objective, TokenObjective)
    sample = objective.split(stage.batches(0))[0]
    with evaluating(base):
        # A first pass also compiles kernels and claims memory.
        passes = timeit.repeat(lambda: objective.predict(base, sample).losses.cpu(), number=1, repeat=2)
    seconds = min(passes) / _tokens(sample, objective, base) / processes.count()

    batches = map(stage.batches, range(min(plan.steps, _STEPS_SURVEYED)))
    tokens = fmean(sum(_tokens(part, objective, base) for part in objective.split(one)) for one in batches)
    scoring = seconds * tokens * min(plan.steps, plan.batches.steps_per_epoch) if plan.beta else 0
    tokens += sum(method.overhead() for method in stage.methods)
    step = seconds * (_LORA_STEP * tokens if plan.lora else _FULL_STEP * tokens + _OPTIMISER_STEP)
    # Stopping early takes at least an epoch and a half.
    steps = fmean([plan.steps, 1.5 * plan.batches.steps_per_epoch]) if plan.stops_early else plan.steps
    models = 1 if measurement.knows_base(plan.base, base, objective) else 2
    curve = Curve(plan.probes, objective, plan.steps, plan.probe_tokens)
    earlier = sum(task.cost for task in plan.earlier_tasks.values())
    measuring = seconds * (models * measurement.cost + curve.cost + earlier + 2 * plan.quiz_cost)

    stack = " + ".join(method.name for method in stage.methods if not isinstance(method, Plateau))
    size = count(plan.batch_size, "pair" if plan.beta else "row")
    trained = f"LoRA of rank {plan.lora}" if plan.lora else "full fine-tuning"
    if processes.count() > 1:
        trained += f" by {processes.count()} processes ({'FSDP' if plan.placement.fsdp else 'DDP'})"
    progress.note(
        f"Method: {stack}; {trained} on {plan.placement.device.type} in {plan.precision}.\n"
        f"{'Up to ' * plan.stops_early}{count(plan.steps, 'step')} of {size} "
        f"of up to {plan.max_length} tokens, at learning rate {lr:g}.\n"
        f"Estimated time: {progress.duration(scoring + steps * step + measuring + seconds * _SAVING)}"
        + (f", of which measuring takes {progress.duration(measuring)}." if measuring else ".")
    )
    if steps * step > 2 * _PATIENT_SECONDS and not (plan.settings.steps or plan.settings.epochs):
        fewer = max(1, round(_PATIENT_SECONDS / step))
        progress.note(
            f"For a shorter run, --steps {fewer} trains for about {progress.duration(_PATIENT_SECONDS)} "
            f"and reads {min(1.0, fewer / plan.batches.steps_per_epoch):.0%} of the rows."
        )


def _tokens(batch: Batch, objective: TokenObjective, model: Any) -> float:
    """A shared prefix is read once, and the output head sees only the positions with a loss."""
    rows = batch.rows()
    if not isinstance(objective, CausalLM):
        return sum(map(len, rows))
    head = model.get_output_embeddings().weight.numel() / model.num_parameters()
    read = tree.size(rows) if objective.reach else sum(map(len, rows))
    return (1 - head) * read + head * int(batch.weights.count_nonzero())
