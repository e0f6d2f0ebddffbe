"""How well what earlier tasks learned suits a new one, judged on its rows before it trains."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from keeptune.inputs.batch import Batch
from keeptune.jobs.tasks.methods.base import TaskStage
from keeptune.jobs.tasks.models.network import TaskModel
from keeptune.models.modes import evaluating

_ROWS_FOR_A_HEAD = 64


def sample(stage: TaskStage, most: int) -> list[Batch]:
    """Rows of the new task, with its labels in proportion, as micro-batches."""
    order, count = stage.rows.targets.argsort(stable=True).tolist(), min(most, len(stage.rows))
    return stage.objective.split(
        stage.rows.select([order[place * len(order) // count] for place in range(count)])
    )


def head_helps(model: TaskModel, stage: TaskStage) -> bool:
    """Whether the newest head beats a blank one. A label of the same name may mean anything in a new task."""
    parts = sample(stage, _ROWS_FOR_A_HEAD)
    with evaluating(model):
        logits = torch.cat([stage.objective.logits(model, part) for part in parts])
    # Halved, since a head that is mostly right is also too sure of itself.
    loss = functional.cross_entropy(logits / 2, torch.cat([part.targets for part in parts]))
    return float(loss) < math.log(logits.shape[1])


def left_out_error(features: Tensor, targets: Tensor) -> float:
    """The mean squared error of ridge regression on each row, had it been fitted without that row."""
    centred = (features - features.mean(0)).cpu().double()
    kernel = centred @ centred.T
    kernel = kernel / kernel.diagonal().mean().clamp(min=1e-12) + 1  # the constant is the intercept
    inverse = torch.linalg.inv(kernel + torch.eye(len(kernel)))
    return float(
        (inverse @ functional.one_hot(targets.cpu()).double() / inverse.diagonal()[:, None]).square().mean()
    )
