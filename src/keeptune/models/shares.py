"""Dividing a batch between the processes of a run."""

from torch import nn

from keeptune import processes
from keeptune.inputs.batch import Batch
from keeptune.models.objectives import Objective
from keeptune.models.sharding import is_sharded


def shares(objective: Objective, model: nn.Module, batch: Batch) -> list[tuple[Batch, int]]:
    """This process's micro-batches, each with the factor for its loss.

    Gradients are averaged over the processes, so the factor is their number. A sharded model runs only
    when all run it, so a process with fewer micro-batches gets stand-ins, whose factor is 0.
    """
    count = processes.count()
    if count == 1:
        return [(part, 1) for part in objective.split(batch)]
    mask = batch.inputs.get("attention_mask")
    order = list(range(len(batch))) if mask is None else mask.sum(1).argsort(stable=True).tolist()
    # Dealt there and back, the longest first, so that the shares are about equal in tokens.
    turns = processes.index(), 2 * count - 1 - processes.index()
    rows = sorted(row for place, row in enumerate(reversed(order)) if place % (2 * count) in turns)
    parts = [(part, count) for part in (objective.split(batch.select(rows)) if rows else [])]
    if is_sharded(model) and (lacking := max(processes.gathered(len(parts))) - len(parts)):
        parts += [(objective.split(batch.select(order[:1]))[0], 0)] * lacking
    return parts
