"""Scoring a batch without training on it, for methods that weigh targets by how hard they are."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from keeptune import processes
from keeptune.inputs.batch import Batch
from keeptune.models.modes import evaluating
from keeptune.models.objectives import Objective
from keeptune.models.shares import shares
from keeptune.train.method import Stage

_FORWARD_COST = 0.25  # of a scored token, in trained tokens


def target_losses(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """[rows, targets a row], with zero where a target has no weight."""
    losses = torch.zeros_like(batch.weights).reshape(len(batch), -1)
    # Splitting reorders the rows, and the windows of one document share an id.
    numbered = replace(batch, row_ids=torch.arange(len(batch)))
    with evaluating(model):
        for part, factor in shares(objective, model, numbered):
            wanted = (part.weights != 0).reshape(len(part), -1)
            rows, positions = wanted.nonzero(as_tuple=True)
            places = part.row_ids[rows].to(losses.device), positions.to(losses.device)
            losses[places] += bool(factor) * objective.predict(model, part).losses.to(losses)
    return processes.summed(losses)


def row_losses(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """[rows]: the weighted mean over each row's targets, or zero if it has none."""
    weights = batch.weights.reshape(len(batch), -1)
    return (target_losses(model, objective, batch) * weights).sum(1) / weights.sum(1).clamp(min=1e-12)


def scoring_cost(stage: Stage) -> float:
    """Of one forward pass over a step's rows, in trained tokens."""
    if stage.language:
        return _FORWARD_COST * stage.language.tokens_per_step
    mask = stage.batches(0).inputs.get("attention_mask")
    return 0.0 if mask is None else _FORWARD_COST * int(mask.sum())
