"""Trying the default learning rate on the model itself. Its width does not tell what would wreck it.

Adam's first step moves every weight by the rate, against the sign of its gradient. That step is taken, and
taken back, at ever lower rates for as long as a lower one ends at a lower loss.
"""

import math

import torch
from torch import nn

from keeptune import processes, progress
from keeptune.methods.trimming import total_loss
from keeptune.models.modes import without_dropout
from keeptune.models.objectives import summed_loss
from keeptune.models.sharding import is_sharded
from keeptune.models.shares import shares
from keeptune.train.method import Stage

_MOST_HALVINGS = 4


def checked_rate(model: nn.Module, stage: Stage, rate: float) -> float:
    """The weights are left exactly as they were."""
    # The step's own rows alone would favour memorising, and other rows alone a rate too low to teach facts.
    batches = stage.batches(0), stage.batches(1)
    with without_dropout(model.train()):  # activations are recomputed only in that mode
        for part, factor in shares(stage.objective, model, batches[0]):
            (factor * summed_loss(stage.objective, model, part)).backward()
    model.eval()
    moves = []
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        sign = (gradient if is_sharded(model) else processes.summed(gradient)).sign_()
        moves.append((weight, weight.detach().clone(), sign))
    model.zero_grad()

    @torch.no_grad()
    def move(size: float) -> None:
        for weight, start, sign in moves:
            weight.copy_(start - size * sign if size else start)

    def loss_at(size: float) -> float:
        move(size)
        loss = total_loss(model, stage.objective, batches)
        return loss if math.isfinite(loss) else math.inf

    best, least = rate, loss_at(rate)
    for _ in range(_MOST_HALVINGS):
        if (loss := loss_at(best / 2)) >= least and math.isfinite(least):
            break
        best, least = best / 2, loss
    move(0)
    if best < rate:
        progress.note(f"A trial step at rate {rate:g} overshoots on this model, so the rate is lowered.")
    return float(f"{best:.1e}")
