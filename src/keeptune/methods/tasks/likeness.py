"""How well a set of features suits a new task: the test by which earlier tasks are found to be like it."""

import torch
from torch import Tensor
from torch.nn import functional

from keeptune.inputs.batch import Batch
from keeptune.methods.tasks.base import TaskStage


def sample(stage: TaskStage, most: int) -> list[Batch]:
    """Evenly spaced rows of the new task, as micro-batches."""
    rows = stage.rows
    count = min(most, len(rows))
    return stage.objective.split(rows.select([place * len(rows) // count for place in range(count)]))


def left_out_error(features: Tensor, targets: Tensor) -> float:
    """The mean squared error of ridge regression on each row, had it been fitted without that row."""
    centred = (features - features.mean(0)).cpu().double()
    kernel = centred @ centred.T
    kernel = kernel / kernel.diagonal().mean().clamp(min=1e-12) + 1  # the constant is the intercept
    inverse = torch.linalg.inv(kernel + torch.eye(len(kernel)))
    return float(
        (inverse @ functional.one_hot(targets.cpu()).double() / inverse.diagonal()[:, None]).square().mean()
    )
