"""What a method for tasks in sequence adds to the method protocol, and the helpers that several share.

An instance lasts for one task. Its `state` is what it remembers of the tasks so far: that is stored with the
model, and given to `load_state` before `prepare` when the next task arrives.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from keeptune.inputs.batch import Batch
from keeptune.jobs.tasks.network import TaskModel, TaskObjective
from keeptune.jobs.tasks.records import Mode
from keeptune.models.modes import evaluating
from keeptune.train.method import Method, Stage

_ROUNDING = 1e-6  # of the features' squared length: rows that differ by less are the same
_ROWS_FOR_A_HEAD = 64


@dataclass(frozen=True, kw_only=True)
class TaskStage(Stage):
    objective: TaskObjective
    task: int
    rows: Batch  # all that it trains on
    steps_per_epoch: int


class TaskMethod(Method):
    encoders: ClassVar[tuple[Mode, ...]] = (
        "adapter",
        "full",
        "frozen",
    )  # what it can train, the default first
    warm_head: ClassVar[bool] = True  # a label's weights may start from an earlier task's of the same name
    lr_scale: ClassVar[float] = 1.0  # of the default learning rate
    version: ClassVar[int] = 3  # in the key of a finished run; see `Sequence.training`
    reliance = ""  # what `draws_on` measures
    memory: dict[str, Tensor]

    def __init__(self, settings: Any = None) -> None:
        super().__init__(settings)
        self.memory = {}

    def design(self) -> dict[str, Any]:
        """The fields of `Design` that it sets."""
        return {}

    def prepare(self, model: Any, stage: Any) -> TaskModel:
        self.model: TaskModel = model
        self.stage: TaskStage = stage
        self.begin()
        return model

    def begin(self) -> None:
        """`self.model` has the new task's parts, and `self.stage` its rows."""

    def start_head(self) -> None:
        """A warm head must beat a blank one: a label of the same name may mean anything in a new task."""
        head = self.model.heads[-1]
        if not head.weight.any():
            return
        parts = sample(self.stage, _ROWS_FOR_A_HEAD)
        with evaluating(self.model):
            logits = torch.cat([self.stage.objective.logits(self.model, part) for part in parts])
        # Halved, since a head that is mostly right is also overconfident.
        loss = functional.cross_entropy(logits / 2, torch.cat([part.targets for part in parts]))
        if float(loss) >= math.log(logits.shape[1]):
            for weight in head.parameters():
                weight.data.zero_()

    def draws_on(self) -> list[float]:
        """After the stage: for each earlier task, how much the new one uses it."""
        return []

    def state(self) -> dict[str, Tensor]:
        return self.memory

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.memory = dict(state)


class Naive(TaskMethod):
    """Keeps training, with no protection."""

    name = "naive"


class Joint(TaskMethod):
    """Trains on all tasks at once, and so only in `tasks run`. It is the usual upper bound."""

    name = "joint"

    def begin(self) -> None:
        self.model.heads.requires_grad_(True)


def sample(stage: TaskStage, most: int, of_each: int = 0) -> list[Batch]:
    """Rows of the new task, as micro-batches. Its labels are in proportion, but have at least `of_each`."""
    targets = stage.rows.targets
    order, count = targets.argsort(stable=True).tolist(), min(most, len(targets))
    chosen = [order[place * len(order) // count] for place in range(count)]
    for label in (targets[chosen].bincount(minlength=int(targets.max()) + 1) < of_each).nonzero():
        chosen += (targets == label).nonzero()[:of_each, 0].tolist()
    return stage.objective.split(stage.rows.select([*dict.fromkeys(chosen)]))


def left_out_error(features: Tensor, targets: Tensor) -> float:
    """The mean squared error of ridge regression on each row, had it been fitted without that row."""
    _, inverse = _ridge(features)
    residuals = inverse @ functional.one_hot(targets.cpu()).double() / inverse.diagonal()[:, None]
    return float(residuals.square().mean())


def read_out(features: Tensor, targets: Tensor, labels: int) -> tuple[Tensor, Tensor]:
    """That regression as a head: weights [labels, width], and biases that give the mean row even odds."""
    rows, inverse = _ridge(features)
    # Near even odds, a logit moves `labels` times as far as its probability.
    weights = labels * (inverse @ functional.one_hot(targets.cpu(), labels).double()).T @ rows
    return weights, -weights @ features.mean(0).cpu().double()


def _ridge(features: Tensor) -> tuple[Tensor, Tensor]:
    """The centred rows over their mean squared length, and the inverse of the regularised kernel."""
    centred = (features - features.mean(0)).cpu().double()
    rounding = _ROUNDING * float(features.square().sum(1).mean())
    rows = centred / centred.square().sum(1).mean().clamp(min=rounding or 1)
    kernel = rows @ centred.T + 1  # the constant is the intercept
    return rows, torch.linalg.inv(kernel + torch.eye(len(kernel)))
