"""CAT: protect the earlier tasks that are unlike the new one, and attend to those that are like it.

From Ke, Liu and Huang (arXiv 2112.10017). A task is similar if a linear read-out of its features predicts the
new labels better than one of the encoder's own. Departures:

- They train both read-outs, and compare them on validation rows. Here both are ridge regressions, compared
  by their leave-one-out error.
- The attention has one head, and its result is added to the task's features, not given a head of its own.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from keeptune.jobs.tasks.methods.hat import HAT
from keeptune.jobs.tasks.methods.likeness import left_out_error, sample
from keeptune.jobs.tasks.models.objective import tokens_of
from keeptune.jobs.tasks.records import Mode
from keeptune.models.modes import evaluating

_MOST_ROWS = 512


class CAT(HAT):
    name = "cat"
    encoders: ClassVar[tuple[Mode, ...]] = ("frozen",)
    reliance = "1 where an earlier task was found to be similar, and is attended to."

    def design(self) -> dict[str, Any]:
        return {"masks": True, "attends": True}

    def begin(self) -> None:
        parts, plugin = sample(self.stage, _MOST_ROWS), self.model.plugins[0]
        given: list[Tensor] = []
        keep: Callable[..., None] = lambda _, arguments: given.append(arguments[0])  # noqa: E731
        with evaluating(self.model), plugin.register_forward_pre_hook(keep):
            for part in parts if self.stage.task else ():
                self.model.features(tokens_of(part), 0)
        if given:
            pooled, targets = torch.cat(given), torch.cat([part.targets for part in parts])
            own = left_out_error(pooled[:, 0], targets)
            with evaluating(self.model):
                errors = [
                    left_out_error(plugin(pooled, task, None)[:, 0], targets)
                    for task in range(self.stage.task)
                ]
            self.model.blends[-1].similar.copy_(torch.tensor(errors) < own)
        super().begin()

    def protected_tasks(self) -> list[int]:
        return (~self.model.blends[-1].similar).nonzero()[:, 0].tolist()

    def draws_on(self) -> list[float]:
        return self.model.blends[-1].similar.float().tolist()
