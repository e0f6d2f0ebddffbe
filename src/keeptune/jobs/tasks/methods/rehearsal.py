"""Methods that rehearse old tasks: from a few rows kept of each, or from rows that the model generates."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from keeptune.inputs.batch import Batch
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.rows import Labelled
from keeptune.jobs.tasks.methods.base import TaskMethod
from keeptune.jobs.tasks.network import TASK
from keeptune.models.generate import generate
from keeptune.models.objectives import Objective
from keeptune.seeds import keyed_seed
from keeptune.train.method import Method, MethodSettings

_TARGETS, _LOGITS = "targets", "logits/"
_ASK = "\nAnswer:"
_ROWS_AT_ONCE = 64


class MemorySettings(MethodSettings):
    rows: int = Field(20, ge=1)  # kept of each task
    batch_size: int = Field(8, ge=1)  # of them a step


class ReplaySettings(MemorySettings):
    strength: float = Field(1.0, ge=0)


class DERSettings(MemorySettings):
    logits: float = Field(0.5, ge=0)  # α
    labels: float = Field(0.5, ge=0)  # β


class KeepsRows(TaskMethod):
    """The kept rows are stored with the model, as tokens.

    They train the shared weights only: their tasks' heads stay fixed.
    """

    Settings: ClassVar[type[MethodSettings]] = MemorySettings

    def end_stage(self, model: nn.Module) -> None:
        rows = self.stage.rows
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(self.stage.seed))
        kept = rows.select(order[: self.settings.rows].sort().values.tolist())
        for name, tensor in (kept.inputs | {_TARGETS: kept.targets}).items():
            self.memory[name] = torch.cat([self.memory.get(name, tensor[:0]), tensor])
        self.memory[f"{_LOGITS}{self.stage.task}"] = self.stage.objective.eval_logits(model, kept)

    def old_losses(self, step: int, of_logits: bool = False) -> Iterator[Tensor]:
        """They sum to the mean loss of some remembered rows: by their labels, or by their old logits."""
        if not self.memory:
            return
        targets, objective = self.memory[_TARGETS], self.stage.objective
        inputs = {name: self.memory[name] for name in self.stage.rows.inputs}
        generator = torch.Generator().manual_seed(keyed_seed(self.stage.seed, "memory", step, of_logits))
        drawn = torch.randperm(len(targets), generator=generator)[: self.settings.batch_size].tolist()
        kept = Batch(inputs, targets, torch.ones(len(targets)), torch.arange(len(targets)))
        for part in objective.split(kept.select(drawn)):
            prediction = objective.predict(self.model, part)
            if not of_logits:
                yield prediction.losses.sum() / len(drawn)
                continue
            task = int(part.inputs[TASK][0])
            then = self.memory[f"{_LOGITS}{task}"][part.row_ids.cpu() - int((inputs[TASK] < task).sum())]
            errors = functional.mse_loss(prediction.logits, then.to(prediction.logits), reduction="none")
            yield errors.mean(1).sum() / len(drawn)


class Replay(KeepsRows):
    name = "replay"
    Settings = ReplaySettings

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        return (self.settings.strength * loss for loss in self.old_losses(step))


class DER(KeepsRows):
    """DER++ (Buzzega et al., arXiv 2004.07211). Logits are kept when a task ends, not along the way."""

    name = "der++"
    Settings = DERSettings

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        yield from (self.settings.logits * loss for loss in self.old_losses(step, of_logits=True))
        yield from (self.settings.labels * loss for loss in self.old_losses(step))


class AGEM(KeepsRows):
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


class LamolSettings(MethodSettings):
    share: float = Field(0.2, ge=0)  # γ: rows generated, per row of the new task
    weight: float = Field(0.25, ge=0)  # λ


class Lamol(Method):
    """One language model answers every task, and generates its own rows of the old ones to rehearse.

        loss = the answers' loss + weight · the loss of the whole rows

    From Sun, Ho and Lee (arXiv 1909.03329). Departures:

    - A row begins with its task's name, in place of a new token for each task.
    - Rows are sampled from the whole distribution, not from the top 20 tokens.
    - The answer is the likeliest of the task's labels, and is not generated freely.
    """

    name = "lamol"
    Settings = LamolSettings
    encoders = ("full",)
    version = TaskMethod.version

    def weigh_targets(self, step: int, model: nn.Module, batch: Batch) -> Tensor:
        """A batch comes with weights on its answers."""
        whole = batch.inputs["attention_mask"].roll(-1, 1).float()
        whole[:, -1] = 0
        return batch.weights / batch.weights.sum() + self.settings.weight * whole / whole.sum()


def as_tokens(task: str, row: Labelled, encoder: Encoder, length: int) -> Tokens:
    """The text is cut to `length` tokens, so that the answer always fits."""
    text = " ".join(filter(None, [row.pair and f"{row.pair}:", row.text]))
    tokens = encoder.bare(" " + " ".join(text.split()))[:length]
    asked = task_prefix(task, encoder) + tokens + encoder.bare(_ASK)
    answer = encoder.bare(f" {row.label}") + encoder.end
    return Tokens(asked + answer, [False] * len(asked) + [True] * len(answer))


def task_prefix(task: str, encoder: Encoder) -> list[int]:
    return encoder.prefix + encoder.bare(f"Task {task}:")


def generate_rows(
    model: Any,
    objective: Objective,
    encoder: Encoder,
    task: str,
    labels: Sequence[str],
    count: int,
    tokens: int,
    seed: int,
) -> list[Labelled]:
    """Of `count` tries, those that end with one of the task's labels."""
    rows = []
    for first in range(0, count, _ROWS_AT_ONCE):
        prompts = [task_prefix(task, encoder)] * min(_ROWS_AT_ONCE, count - first)
        for ids in generate(model, objective, prompts, tokens, seed + first, encoder.end):
            text, _, label = encoder.decode([one for one in ids if one not in encoder.end]).partition(_ASK)
            if text.strip() and label.strip() in labels:
                rows.append(Labelled(text.strip(), label.strip()))
    return rows
