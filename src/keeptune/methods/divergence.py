"""Holding a model to the starting model's predictions on some text."""

from collections.abc import Iterator

from torch import Tensor, nn

from keeptune.inputs.batch import Batch
from keeptune.models.modes import evaluating, without_dropout
from keeptune.models.objectives import TokenObjective, summed_loss
from keeptune.models.shares import shares


def kl_losses(
    objective: TokenObjective,
    model: nn.Module,
    reference: nn.Module,
    batch: Batch,
    scale: float,
    margins: Tensor | None = None,
) -> Iterator[Tensor]:
    """scale * Σ weight · KL(reference || model), a micro-batch at a time.

    `margins` [rows, positions] are added to the reference's logits for the batch's targets.
    """
    for part, factor in shares(objective, model, batch):
        with evaluating(reference):
            teacher = objective.logits(reference, part)  # [positions, vocabulary]
            if margins is not None:
                scored = part.weights != 0
                own = margins.to(teacher)[part.row_ids, : scored.shape[1]]
                teacher.scatter_add_(1, part.targets[scored][:, None], own[scored][:, None])
        # With dropout on, the starting model itself would be penalised.
        with without_dropout(model):
            yield factor * scale * summed_loss(objective, model, part, teacher)
