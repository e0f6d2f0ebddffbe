"""Giving back the part of an update that the new data does not need.

Along the line from the starting weights to the trained ones, learning is nearly flat at the far end,
while forgetting grows with the square of the distance. So the last stretch is mostly the optimiser's
noise, and retreating over it costs little. How far to retreat is read from the new data alone.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from keeptune import progress
from keeptune.inputs.batch import Batch
from keeptune.models.modes import evaluating
from keeptune.models.objectives import Objective

_SHARES = [1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3]


def starting_weights(model: nn.Module, reference: nn.Module) -> dict[str, Tensor]:
    """The reference already holds them, but for an adapter's own, which are small."""
    known = dict(reference.named_parameters())
    return {
        name: known[name].detach() if name in known else weight.detach().clone()
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def trim(
    model: nn.Module,
    start: dict[str, Tensor],
    reference: nn.Module,
    objective: Objective,
    batches: Sequence[Batch],
    tolerance: float,
) -> float:
    """Keep the least share of the update whose learning on `batches` is within `tolerance` of the best."""
    parts = [part for batch in batches for part in objective.split(batch)]
    share = 1.0

    def loss(of: nn.Module) -> float:
        with evaluating(of):
            return sum(
                float((objective.predict(of, part).losses * part.weights[part.weights != 0]).sum())
                for part in parts
            )

    def move_to(wanted: float) -> None:
        nonlocal share
        with torch.no_grad():
            for name, weight in start.items():
                model.get_parameter(name).lerp_(weight, 1 - wanted / share)
        share = wanted

    with progress.bar("Trimming the update", len(_SHARES)) as advance:
        before = loss(reference)
        learned: list[float] = []
        for index, wanted in enumerate(_SHARES):
            move_to(wanted)
            learned.append(before - loss(model))
            advance(1)
            floor = max(learned) - tolerance * abs(max(learned))
            if learned[-1] < floor:
                # The curve is nearly straight between two rungs.
                rung = _SHARES[index - 1]
                move_to(wanted + (rung - wanted) * (floor - learned[-1]) / (learned[-2] - learned[-1]))
                break
    return share
