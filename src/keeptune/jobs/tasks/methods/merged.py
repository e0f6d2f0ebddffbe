"""Methods that keep a copy of the trained weights for each task, so that nothing can be forgotten."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from keeptune.inputs.batch import Batch
from keeptune.jobs.tasks.methods.base import TaskMethod, left_out_error, read_out, sample
from keeptune.jobs.tasks.network import tokens_of
from keeptune.jobs.tasks.records import Mode
from keeptune.models.modes import evaluating
from keeptune.train.method import MethodSettings

_MOST_ROWS = 128  # each earlier task reads them once
_ROWS_A_LABEL = 4  # the fewest that a head's read-out is fitted on
# Times the untrained features' error. After a task on reviews, others had up to 1.2, and newsgroups from 1.9.
_UNFIT = 1.5


class Chained(TaskMethod):
    """Each task starts from the last one's weights."""

    name = "chained"
    reliance = "Each task began with the weights of the one before."

    def design(self) -> dict[str, Any]:
        return {"separate": True}

    def draws_on(self) -> list[float]:
        return [float(task == self.stage.task - 1) for task in range(self.stage.task)]


class Separate(TaskMethod):
    """Each task starts from the same untrained weights, so none helps another."""

    name = "separate"
    warm_head = False

    def design(self) -> dict[str, Any]:
        return {"separate": True}

    def begin(self) -> None:
        with torch.no_grad():
            for name, weight in self.model.body.shared().items():
                weight.copy_(self.memory.setdefault(name, weight.to("cpu", copy=True)))


class MergedSettings(MethodSettings):
    pull: float = Field(0.5, ge=0, lt=1)
    margin: float = Field(0.05, ge=0, le=1)  # the share of the read-out's error that a task must remove


class Merged(TaskMethod):
    """Each task has its own adapter, merged with those of similar tasks.

    1. An earlier task's gate opens if a linear read-out of its features predicts the new labels better than
       one of the untrained features. Label names play no part.
    2. Training starts where the latest such task's ended. If there is none, it starts from the task whose
       features suit best, unless the untrained ones are far better: a fresh start costs more than a poor one.
    3. A head with a new label starts as such a read-out (compare Kumar et al., arXiv 2202.10054). From a
       blank one, a short run on uneven labels may learn only to give the commonest.
    4. The weights that are served are a mean of where this task's training ended and where theirs did:

           served = (1 - a) own + a mean(theirs),    a = pull * their rows / (their rows + own rows)

       Each counts by its rows. A small task overfits in its own way, and the mean cancels much of that.

    Old tasks never change, and a step or a prediction costs what one adapter does.
    """

    name = "merged"
    version = 4
    Settings: ClassVar[Any] = MergedSettings
    encoders: ClassVar[tuple[Mode, ...]] = ("adapter",)
    reliance = "1 where an earlier task's features suit a task, and its weights are merged into that task's."

    def design(self) -> dict[str, Any]:
        return {"separate": True}

    def begin(self) -> None:
        self.memory[f"rows/{self.stage.task}"] = torch.tensor(len(self.stage.rows))
        self._load(self.memory.setdefault("untrained", self._weights()))
        self._similar: list[int] = []
        if not self.stage.task:
            return
        parts = sample(self.stage, _MOST_ROWS)
        with evaluating(self.model):
            *earlier, untrained = (self._features(parts, task) for task in range(self.stage.task + 1))
            self._similar, start = self._route(earlier, untrained, _targets(parts))
        if start is not None:
            self._load(self.memory[f"ended/{start}"])

    def start_head(self) -> None:
        super().start_head()
        head = self.model.heads[-1]
        if not head.weight.any(1).all():
            parts = sample(self.stage, _MOST_ROWS, _ROWS_A_LABEL)
            with evaluating(self.model):
                fitted = read_out(self._features(parts, self.stage.task), _targets(parts), len(head.bias))
                for weight, values in zip(head.parameters(), fitted, strict=True):
                    weight.copy_(values)

    def _features(self, parts: list[Batch], task: int) -> Tensor:
        with self.stage.objective.placement.autocast():
            return torch.cat([self.model.features(tokens_of(part), task) for part in parts]).float()

    def end_stage(self, model: nn.Module) -> None:
        self.memory[f"ended/{self.stage.task}"] = self._weights()
        self._load(self._served(self.stage.task, self._similar))

    def _served(self, task: int, others: list[int]) -> Tensor:
        own = self.memory[f"ended/{task}"]
        rows = {one: int(self.memory[f"rows/{one}"]) for one in [*others, task]}
        scale = self.settings.pull / sum(rows.values())
        return own + sum(scale * rows[one] * (self.memory[f"ended/{one}"] - own) for one in rows)

    def draws_on(self) -> list[float]:
        return [float(task in self._similar) for task in range(self.stage.task)]

    def _route(
        self, earlier: list[Tensor], untrained: Tensor, targets: Tensor
    ) -> tuple[list[int], int | None]:
        """From features [rows, width]: the tasks whose gates are open, and the one to start from, if any."""
        *errors, yardstick = (left_out_error(one, targets) for one in [*earlier, untrained])
        similar = [
            task for task, error in enumerate(errors) if error < (1 - self.settings.margin) * yardstick
        ]
        start = similar[-1] if similar else errors.index(min(errors))
        return similar, start if errors[start] < _UNFIT * yardstick else None

    def _weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.model.body.shared().values()).detach().cpu()

    @torch.no_grad()
    def _load(self, vector: Tensor, earlier: int | None = None) -> None:
        """Into the new task's adapter, or into that of an `earlier` one."""
        weights = list(self.model.body.shared().values() if earlier is None else self.model.copies[earlier])
        for weight, values in zip(weights, vector.split([one.numel() for one in weights]), strict=True):
            weight.copy_(values.view_as(weight))


def _targets(parts: list[Batch]) -> Tensor:
    return torch.cat([part.targets for part in parts])
