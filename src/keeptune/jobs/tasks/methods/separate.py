"""A copy of the trained weights for each task, so that nothing can be forgotten."""

from typing import Any

import torch

from keeptune.jobs.tasks.methods.base import TaskMethod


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
