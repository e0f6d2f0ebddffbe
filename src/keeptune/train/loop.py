"""The one training loop. It knows batches, an objective and methods, and no model family."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from accelerate import Accelerator
from torch import nn

from keeptune import progress
from keeptune.errors import InputError, RunError
from keeptune.inputs.batch import Batch
from keeptune.models.modes import seeded
from keeptune.runs.records import StepLog
from keeptune.seeds import keyed_seed
from keeptune.train.checkpoint import load_checkpoint, save_checkpoint
from keeptune.train.interrupts import deferred_interrupts
from keeptune.train.method import Method, Stage

_SECONDS_BETWEEN_CHECKPOINTS = 300

Decay = Literal["linear", "cosine", "steps", "none"]


class Diverged(RunError):
    pass


@dataclass(frozen=True)
class Optimisation:
    """AdamW, with a linear warm-up over a share of the steps and then a decay to zero, or none."""

    lr: float
    warmup: float = 0.05
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    decay: Decay = "linear"
    beta2: float = 0.999
    momentum: float | None = None  # with it, plain descent takes AdamW's place
    nesterov: bool = False

    def rate(self, step: int, steps: int) -> float:
        warm = max(1, round(self.warmup * steps))
        left = min(1.0, (steps - step) / max(1, steps - warm))
        decayed = {
            "linear": left,
            "cosine": (1 - math.cos(math.pi * left)) / 2,
            "steps": 0.2
            ** sum(step >= share * steps for share in (0.3, 0.6, 0.8)),  # the usual one for CIFAR
            "none": 1.0,
        }[self.decay]
        return self.lr * min((step + 1) / warm, decayed)

    def optimizer(self, weights: Sequence[nn.Parameter]) -> torch.optim.Optimizer:
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        if self.momentum is None:
            return torch.optim.AdamW(groups, self.lr, (0.9, self.beta2), fused=True)
        return torch.optim.SGD(groups, self.lr, self.momentum, nesterov=self.nesterov)


def train(
    model: nn.Module,
    stage: Stage,
    methods: Sequence[Method],
    optimisation: Optimisation,
    checkpoint: Path | None = None,
    checkpoint_every: int | None = None,
) -> list[StepLog]:
    """Train `model`, as the methods have prepared it, going on from `checkpoint` if that exists."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    # The objective places the batches and sets the precision, so that measuring gets the same.
    accelerator = Accelerator(device_placement=False)
    # Accelerate's precision is global to the process, and a trainer before us may have set it.
    accelerator.native_amp, accelerator.scaler = False, None
    if accelerator.num_processes > 1:
        raise InputError("keeptune trains in one process. Start it without torchrun or accelerate launch.")
    optimizer = optimisation.optimizer(weights)
    log: list[StepLog] = []
    over = False
    if checkpoint and checkpoint.exists():
        log, over = load_checkpoint(checkpoint, model, optimizer, methods)
        progress.note(f"Going on from the checkpoint at step {len(log)} of {stage.steps}.")
    running = accelerator.prepare_model(model)
    _start_training(model)

    def take_step(step: int) -> StepLog:
        started = time.monotonic()
        batch = stage.batches(step)
        for method in methods:
            batch = method.choose_batch(step, batch)
        for method in methods:
            batch = batch.with_weights(method.weigh_targets(step, model, batch))
        compute = partial(_compute_gradients, accelerator, running, stage, methods, step, batch)
        loss, extra = compute()
        for method in methods:
            method.adjust_gradients(step, model, compute)
        norm = accelerator.clip_grad_norm_(weights, optimisation.max_grad_norm or math.inf)
        if not math.isfinite(loss + sum(extra.values()) + float(norm)):
            raise Diverged(
                f"The loss or its gradient is not finite at step {step + 1}, so no model was saved. "
                f"Lower --lr (now {optimisation.lr:g}); at step 1, the model's own weights are at fault."
            )
        rate = optimisation.rate(step, stage.steps)
        for group in optimizer.param_groups:
            group["lr"] = rate
        for method in methods:
            method.before_step(step, optimizer)
        rate = optimizer.param_groups[0]["lr"]
        optimizer.step()
        optimizer.zero_grad()
        for method in methods:
            method.after_step(step, optimizer)
        tokens, seconds = int(batch.weights.count_nonzero()), time.monotonic() - started
        return StepLog(step=step + 1, lr=rate, loss=loss, extra=extra, tokens=tokens, seconds=seconds)

    saved_at = time.monotonic()
    with (
        progress.bar("Training steps", stage.steps, len(log)) as advance,
        deferred_interrupts() as interrupted,
    ):
        while not over:
            with seeded(keyed_seed(stage.seed, "step", len(log))):
                log.append(take_step(len(log)))
                with torch.no_grad():
                    stops = [method.observe(model, log[-1]) for method in methods]
            over = any(stops) or len(log) >= stage.steps
            advance(1)
            if checkpoint_every:
                due = len(log) % checkpoint_every == 0
            else:
                due = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
            stopping = interrupted.is_set()
            if checkpoint and (due or over or stopping):
                save_checkpoint(checkpoint, model, None if over else optimizer, methods, log)
                saved_at = time.monotonic()
            if stopping:
                raise KeyboardInterrupt
    if interrupted.is_set():
        raise KeyboardInterrupt

    for method in methods:
        method.end_stage(model)
    model.eval()
    accelerator.free_memory()
    return log


def _compute_gradients(
    accelerator: Accelerator,
    model: nn.Module,
    stage: Stage,
    methods: Sequence[Method],
    step: int,
    batch: Batch,
) -> tuple[float, dict[str, float]]:
    model.zero_grad()
    # Fixed over the whole batch before any forward pass, so how it is split changes nothing.
    denominator = float(batch.weights.sum()) or 1.0
    loss = 0.0
    for part in stage.objective.split(batch):
        prediction = stage.objective.predict(model, part)
        for method in methods:
            prediction = prediction.with_losses(method.scale_losses(step, part, prediction))
        share = (prediction.losses * part.weights[part.weights != 0]).sum() / denominator
        del prediction  # the logits are the largest tensor of all
        accelerator.backward(share)
        loss += share.item()
    extra: dict[str, float] = {}
    for method in methods:
        for added in method.extra_losses(step, model):
            accelerator.backward(added)
            extra[method.name] = extra.get(method.name, 0.0) + added.item()
    return loss, extra


def _start_training(model: nn.Module) -> None:
    model.train()
    for module in model.modules():
        # A frozen batch norm's statistics would move, and an adapter does not save them.
        frozen = not any(weight.requires_grad for weight in module.parameters(recurse=False))
        if frozen and getattr(module, "track_running_stats", False):
            module.eval()
