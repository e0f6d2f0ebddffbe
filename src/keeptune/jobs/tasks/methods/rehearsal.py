"""Methods that keep a few rows of every task. Those rows are stored with the model, as tokens.

Old rows train the shared weights only: their tasks' heads stay fixed.
"""

from collections.abc import Callable, Iterator
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from keeptune.inputs.batch import Batch
from keeptune.jobs.tasks.methods.base import TaskMethod
from keeptune.jobs.tasks.models.objective import TASK
from keeptune.seeds import keyed_seed
from keeptune.train.method import MethodSettings

_TARGETS, _LOGITS = "targets", "logits/"


class MemorySettings(MethodSettings):
    rows: int = Field(20, ge=1)  # kept of each task
    batch_size: int = Field(8, ge=1)  # of them a step


class ReplaySettings(MemorySettings):
    strength: float = Field(1.0, ge=0)


class DERSettings(MemorySettings):
    logits: float = Field(0.5, ge=0)  # α
    labels: float = Field(0.5, ge=0)  # β


class Remembers(TaskMethod):
    Settings: ClassVar[type[MethodSettings]] = MemorySettings

    def end_stage(self, model: nn.Module) -> None:
        rows = self.stage.rows
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(self.stage.seed))
        kept = rows.select(order[: self.settings.rows].sort().values.tolist())
        for name, tensor in (kept.inputs | {_TARGETS: kept.targets}).items():
            self.memory[name] = torch.cat([self.memory.get(name, tensor[:0]), tensor])
        self.memory[f"{_LOGITS}{self.stage.task}"] = self.stage.objective.answers(model, kept)

    def old_losses(self, step: int, of_logits: bool = False) -> Iterator[Tensor]:
        """They sum to the mean loss of some remembered rows: by their labels, or by their old logits."""
        if not self.memory:
            return
        targets, objective = self.memory[_TARGETS], self.stage.objective
        inputs = {name: self.memory[name] for name in self.stage.rows.inputs}
        generator = torch.Generator().manual_seed(keyed_seed(self.stage.seed, "memory", step, of_logits))
        drawn = torch.randperm(len(targets), generator=generator)[: self.settings.batch_size].tolist()
        for part in objective.split(
            Batch(inputs, targets, torch.ones(len(targets)), torch.arange(len(targets))).select(drawn)
        ):
            prediction = objective.predict(self.model, part)
            if not of_logits:
                yield prediction.losses.sum() / len(drawn)
                continue
            task = int(part.inputs[TASK][0])
            then = self.memory[f"{_LOGITS}{task}"][part.row_ids.cpu() - int((inputs[TASK] < task).sum())]
            errors = functional.mse_loss(prediction.logits, then.to(prediction.logits), reduction="none")
            yield errors.mean(1).sum() / len(drawn)


class Replay(Remembers):
    name = "replay"
    Settings = ReplaySettings

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        return (self.settings.strength * loss for loss in self.old_losses(step))


class DER(Remembers):
    """DER++ (Buzzega et al., arXiv 2004.07211). Logits are kept when a task ends, not along the way."""

    name = "der++"
    Settings = DERSettings

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        yield from (self.settings.logits * loss for loss in self.old_losses(step, of_logits=True))
        yield from (self.settings.labels * loss for loss in self.old_losses(step))


class AGEM(Remembers):
    """A-GEM (Chaudhry et al., arXiv 1812.00420): the gradient loses any part that opposes the old rows'."""

    name = "a-gem"

    def adjust_gradients(self, step: int, model: nn.Module, recompute: Callable[[], object]) -> None:
        if not self.memory:
            return
        weights = [weight for weight in self.model.body.shared().values() if weight.grad is not None]
        old = [torch.zeros_like(weight) for weight in weights]
        for loss in self.old_losses(step):
            torch._foreach_add_(old, torch.autograd.grad(loss, weights, materialize_grads=True))
        project([weight.grad for weight in weights if weight.grad is not None], old)


def project(gradients: list[Tensor], old: list[Tensor]) -> None:
    agreement = sum(float((new * one).sum()) for new, one in zip(gradients, old, strict=True))
    if agreement < 0:
        torch._foreach_add_(gradients, old, alpha=-agreement / sum(float(one.square().sum()) for one in old))
