"""The one training loop. It knows batches, an objective and methods, and no model family."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from keeptune import processes, progress
from keeptune.errors import RunError
from keeptune.models.modes import seeded
from keeptune.models.sharding import whole
from keeptune.runs.records import StepLog
from keeptune.seeds import keyed_seed
from keeptune.train.checkpoint import load_checkpoint, save_checkpoint
from keeptune.train.gradients import Gradients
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
    momentum: float | None = None  # if given, the optimiser is SGD
    nesterov: bool = False

    def lr_at(self, step: int, steps: int) -> float:
        warm = max(1, round(self.warmup * steps))
        left = min(1.0, (steps - step) / max(1, steps - warm))
        drops = sum(step >= share * steps for share in (0.3, 0.6, 0.8))  # the usual schedule for CIFAR
        cosine = (1 - math.cos(math.pi * left)) / 2
        decayed = {"linear": left, "cosine": cosine, "steps": 0.2**drops, "none": 1.0}[self.decay]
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
    """Train `model`, as the methods have prepared it, resuming from `checkpoint` if that exists."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = optimisation.optimizer(weights)
    log: list[StepLog] = []
    over = False
    if checkpoint and checkpoint.exists():
        log, over = load_checkpoint(checkpoint, model, optimizer, methods)
        progress.note(f"Resuming from the checkpoint at step {len(log)} of {stage.steps}.")
    gradients = Gradients(model, stage, methods)
    _start_training(model)

    def take_step(step: int) -> StepLog:
        started = time.monotonic()
        batch = stage.batches(step)
        for method in methods:
            batch = method.choose_batch(step, batch)
        if not len(batch):
            return StepLog(
                step=step + 1, lr=0, loss=0, extra={}, tokens=0, seconds=time.monotonic() - started
            )
        for method in methods:
            batch = batch.with_weights(method.weigh_targets(step, model, batch))
        compute = partial(gradients.compute, step, batch)
        loss, extra = compute()
        for method in methods:
            method.adjust_gradients(step, model, compute)
        norm = whole(nn.utils.clip_grad_norm_(weights, optimisation.max_grad_norm or math.inf))
        if not math.isfinite(loss + sum(extra.values()) + float(norm)):
            raise Diverged(
                f"The loss or its gradient is not finite at step {step + 1}, so no model was saved. "
                f"Lower --lr (now {optimisation.lr:g}); at step 1, the model's own weights are at fault."
            )
        for group in optimizer.param_groups:
            group["lr"] = optimisation.lr_at(step, stage.steps)
        for method in methods:
            method.before_step(step, optimizer)
        lr = optimizer.param_groups[0]["lr"]
        optimizer.step()
        optimizer.zero_grad()
        for method in methods:
            method.after_step(step, optimizer)
        tokens, seconds = int(batch.weights.count_nonzero()), time.monotonic() - started
        return StepLog(step=step + 1, lr=lr, loss=loss, extra=extra, tokens=tokens, seconds=seconds)

    saved_at = time.monotonic()
    with (
        progress.bar("Training steps", stage.steps, len(log)) as advance,
        deferred_interrupts(saving=bool(checkpoint)) as interrupted,
    ):
        while not over:
            with seeded(keyed_seed(stage.seed, "step", len(log))):
                log.append(take_step(len(log)))
                with torch.no_grad():
                    stops = [method.observe(model, log[-1]) for method in methods]
            advance(1)
            if checkpoint_every:
                due = len(log) % checkpoint_every == 0
            else:
                due = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
            votes = processes.gathered((any(stops) or len(log) >= stage.steps, due, interrupted.is_set()))
            over, due, stopping = map(any, zip(*votes, strict=True))
            if checkpoint and (due or over or stopping):
                save_checkpoint(checkpoint, model, None if over else optimizer, methods, log)
                saved_at = time.monotonic()
            if stopping:
                raise KeyboardInterrupt
    if any(processes.gathered(interrupted.is_set())):
        raise KeyboardInterrupt

    for method in methods:
        method.end_stage(model)
    model.eval()
    return log


def _start_training(model: nn.Module) -> None:
    model.train()
    for module in model.modules():
        # A frozen batch norm's statistics would move, and an adapter does not save them.
        frozen = not any(weight.requires_grad for weight in module.parameters(recurse=False))
        if frozen and getattr(module, "track_running_stats", False):
            module.eval()


@contextmanager
def deferred_interrupts(saving: bool) -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a request to stop after the current step."""
    fate = ", to save it" if saving else "; this training cannot be resumed"
    message = f"\nStopping after this step{fate}. Interrupt again to stop at once.\n".encode()
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def ask(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        os.write(2, message)  # a buffered stream may be in the middle of a write

    previous = {number: signal.signal(number, ask) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
