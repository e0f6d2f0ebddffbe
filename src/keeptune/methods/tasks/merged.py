"""CTR's gates, on whole adapters: each task has its own, merged with those of the tasks that are like it.

1. An earlier task's gate opens if a linear read-out of its features predicts the new labels better than one
   of the untrained features. Label names play no part.
2. Training starts where the latest such task's ended, or from the untrained weights if there is none.
3. The weights that are served are a mean of where this task's training ended and where theirs did:

       served = (1 - a) own + a mean(theirs),    a = pull * their rows / (their rows + own rows)

   Each counts by its rows. A small task overfits in its own way, and the mean cancels much of that.

Old tasks never change, and a step or a prediction costs what one adapter does.
"""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from keeptune.methods.tasks.base import TaskMethod
from keeptune.methods.tasks.likeness import left_out_error, sample
from keeptune.models.modes import evaluating
from keeptune.models.tasks.objective import tokens_of
from keeptune.runs.tasks import Mode
from keeptune.train.method import MethodSettings

_MOST_ROWS = 128  # each earlier task reads them once


class MergedSettings(MethodSettings):
    pull: float = Field(0.5, ge=0, lt=1)
    margin: float = Field(0.05, ge=0, le=1)  # the share of the read-out's error that a task must remove


class Merged(TaskMethod):
    name = "merged"
    Settings = MergedSettings
    encoders: ClassVar[tuple[Mode, ...]] = ("adapter",)
    reliance = "1 where an earlier task's features suit a task, and its weights are merged into that task's."

    def design(self) -> dict[str, Any]:
        return {"separate": True}

    def begin(self) -> None:
        self.memory[f"rows/{self.stage.task}"] = torch.tensor(len(self.stage.rows))
        self._load(self.memory.setdefault("untrained", self._weights()))
        self._alike = self._open_gates() if self.stage.task else []
        if self._alike:
            self._load(self.memory[f"ended/{self._alike[-1]}"])

    def end_stage(self, model: nn.Module) -> None:
        own = self.memory[f"ended/{self.stage.task}"] = self._weights()
        rows = {task: int(self.memory[f"rows/{task}"]) for task in [*self._alike, self.stage.task]}
        scale = self.settings.pull / sum(rows.values())
        self._load(own + sum(scale * rows[task] * (self.memory[f"ended/{task}"] - own) for task in rows))

    def draws_on(self) -> list[float]:
        return [float(task in self._alike) for task in range(self.stage.task)]

    def _open_gates(self) -> list[int]:
        parts = sample(self.stage, _MOST_ROWS)
        targets = torch.cat([part.targets for part in parts])
        with evaluating(self.model), self.stage.objective.placement.autocast():
            features = [
                torch.cat([self.model.features(tokens_of(part), task) for part in parts])
                for task in range(self.stage.task + 1)
            ]
        *errors, untrained = (left_out_error(one, targets) for one in features)
        return [task for task, error in enumerate(errors) if error < (1 - self.settings.margin) * untrained]

    def _weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.model.body.shared().values()).detach().cpu()

    @torch.no_grad()
    def _load(self, vector: Tensor) -> None:
        weights = list(self.model.body.shared().values())
        for weight, values in zip(weights, vector.split([one.numel() for one in weights]), strict=True):
            weight.copy_(values.view_as(weight))
