"""Penalties on moving the shared weights from where the last task left them."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor, nn

from keeptune.jobs.tasks.methods.base import TaskMethod
from keeptune.methods.l2_sp import L2SP
from keeptune.models.modes import without_dropout
from keeptune.train.method import MethodSettings


class L2Settings(MethodSettings):
    strength: float = Field(1.0, ge=0)


class L2(TaskMethod):
    """L2-SP, started anew at each task but the first."""

    name = "l2"
    Settings = L2Settings

    def begin(self) -> None:
        self._penalty = L2SP(L2SP.Settings(strength=self.settings.strength if self.stage.task else 0.0))
        # A reference with no weights makes it keep copies of its own.
        self._penalty.prepare(self.model.body, replace(self.stage, reference=nn.Module()))

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        return self._penalty.extra_losses(step, self.model.body)


class EWCSettings(MethodSettings):
    strength: float = Field(1000.0, ge=0)
    rows: int = Field(64, ge=1)  # of each task, for its Fisher


class EWC(TaskMethod):
    """strength / 2 · Σ F (θ − θ_last)², with F summed over tasks (Schwarz et al., arXiv 1805.06370).

    F is the mean over rows of the squared gradient, for a label drawn from the model. The `ewc` of `tune`
    gets its F from old text before training; here a task's rows are gone by then, so it is taken after.
    """

    name = "ewc"
    Settings = EWCSettings

    def begin(self) -> None:
        self._weights = self.model.body.shared()
        self._start = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self.memory = {name: fisher.to(self.model.device) for name, fisher in self.memory.items()}

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        for name, fisher in self.memory.items():
            yield (
                self.settings.strength
                / 2
                * (fisher * (self._weights[name] - self._start[name]).square()).sum()
            )

    def end_stage(self, model: nn.Module) -> None:
        rows, objective = self.stage.rows, self.stage.objective
        generator = torch.Generator().manual_seed(self.stage.seed)
        chosen = torch.randperm(len(rows), generator=generator)[: self.settings.rows].tolist()
        for row in chosen:
            with without_dropout(model):
                scores = objective.logits(model, objective.split(rows.select([row]))[0])[0].log_softmax(-1)
            label = int(torch.multinomial(scores.detach().exp().cpu(), 1, generator=generator))
            gradients = torch.autograd.grad(
                scores[label], list(self._weights.values()), materialize_grads=True
            )
            for name, gradient in zip(self._weights, gradients, strict=True):
                self.memory[name] = self.memory.get(name, 0) + gradient.square() / len(chosen)
