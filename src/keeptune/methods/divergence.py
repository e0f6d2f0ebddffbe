"""Holding a model to the starting model's predictions on some text."""

from collections.abc import Iterator

from torch import Tensor, nn

from keeptune.inputs.batch import Batch
from keeptune.models.modes import evaluating, without_dropout
from keeptune.models.objectives import TokenObjective, summed_loss
from keeptune.models.shares import shares


def kl_losses(
    objective: TokenObjective, model: nn.Module, reference: nn.Module, batch: Batch, scale: float
) -> Iterator[Tensor]:
    """scale * Σ weight · KL(reference || model), a micro-batch at a time."""
    for part, factor in shares(objective, model, batch):
        with evaluating(reference):
            teacher = objective.logits(reference, part)  # [positions, vocabulary]
        # With dropout on, the starting model itself would be penalised.
        with without_dropout(model):
            yield factor * scale * summed_loss(objective, model, part, teacher)
