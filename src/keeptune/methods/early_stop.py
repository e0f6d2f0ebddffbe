"""Ending a stage by a loss on validation rows. It joins the stack when a study's stage has a rule."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from keeptune.models.adapters import changing_weights
from keeptune.models.sharding import sliced_like, whole
from keeptune.runs.records import StepLog
from keeptune.train.method import Method, Stage


class EarlyStop(Method):
    """Stops after `patience` readings without a new best, or at the first that is at most `below`.

    Either way the stage ends with the weights of the best reading, taken at step `best_step`.
    """

    name = "early-stop"

    def __init__(
        self, read: Callable[[nn.Module], float], every: int, patience: int, below: float | None
    ) -> None:
        super().__init__()
        self._read, self._every, self._patience = read, every, patience
        self._below = -math.inf if below is None else below
        self._best: dict[str, Tensor] = {}
        self.best_loss, self.best_step = math.inf, 0

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        self._steps = stage.steps
        return model

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        if log.step % self._every and log.step < self._steps:
            return False
        if (loss := self._read(model)) < self.best_loss:
            self.best_loss, self.best_step = loss, log.step
            self._best = {
                name: whole(weight.detach()).to("cpu", copy=True)
                for name, weight in changing_weights(model).items()
            }
        return loss <= self._below or log.step - self.best_step >= self._patience * self._every

    def end_stage(self, model: nn.Module) -> None:
        with torch.no_grad():
            for name, best in self._best.items():
                weight = model.get_parameter(name)
                weight.copy_(sliced_like(best, weight))

    def state(self) -> dict[str, Tensor]:
        return self._best | {"": torch.tensor([self.best_loss, self.best_step], dtype=torch.float64)}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.best_loss, step = state.pop("").tolist()
        self._best, self.best_step = state, int(step)
