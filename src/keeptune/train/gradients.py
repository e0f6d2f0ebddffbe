"""A step's gradients: over its micro-batches, the losses that methods add, and all processes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from keeptune import processes
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, joined, sent
from keeptune.models.experts import router_loss
from keeptune.models.modes import seeded, without_dropout
from keeptune.models.objectives import (
    GroupObjective,
    Objective,
    denominator,
    local_losses,
    local_micro_batches,
    summed_loss_and_terms,
    task_loss,
    task_mode,
)
from keeptune.models.sharding import is_sharded, whole
from keeptune.seeds import keyed_seed
from keeptune.train.method import Method, Stage

_TASK = ""  # the task's key among the losses; the others are the methods' names


def extra_row_losses(objective: Objective, model: nn.Module, rows: Batch) -> Iterator[Tensor]:
    """The losses of a method's `extra_rows`, a micro-batch at a time."""
    # With dropout on, the starting model itself would be penalised for differing from its own targets.
    with without_dropout(model):
        yield from local_losses(objective, model, rows)


class Gradients:
    def __init__(self, model: nn.Module, stage: Stage, methods: Sequence[Method]) -> None:
        self._model, self._stage, self._methods = model, stage, methods
        self._scalers = [one for one in methods if type(one).scale_losses is not Method.scale_losses]
        grouped = isinstance(stage.objective, GroupObjective)
        if grouped and self._scalers:
            raise InputError(
                f"{self._scalers[0].name} scales the loss of each target, and this objective has one loss "
                "for a group of rows. Choose another --method."
            )
        self._can_join = not (grouped or self._scalers)  # the task's rows and the methods', in one pass
        replicated = processes.count() > 1 and not is_sharded(model)  # FSDP averages as it goes
        self._replicas = DistributedDataParallel(_Touch(model)) if replicated else None
        self._dropout: bool | None = None
        self._done = -1  # the last step that was computed

    def compute(self, step: int, batch: Batch) -> tuple[float, dict[str, float]]:
        """Replace the model's gradients. Return the task's loss, and what each method added."""
        self._model.zero_grad()
        self._parts: list[tuple[Batch, Tensor]] = []  # micro-batches, with each target's weighted loss
        # Fixed over the whole batch before any forward pass, so how it is split changes nothing.
        total = denominator(self._stage.objective, batch)
        # They stay on the device until all passes are queued, since reading one makes the host wait.
        losses: dict[str, Tensor] = {}

        def add(name: str, loss: Tensor) -> None:
            loss.backward()
            losses[name] = losses.get(name, 0.0) + whole(loss.detach()).float().reshape(())

        rows = {one.name: found for one in self._methods if (found := one.extra_rows(step))}
        if rows and self._can_join and not self._has_dropout(next(iter(rows.values()))):
            losses |= self._in_one_pass({_TASK: batch.with_weights(batch.weights / total)} | rows)
        else:
            parts = local_micro_batches(self._stage.objective, self._model, batch)
            # Each process needs dropout masks of its own, and all must draw the same numbers afterwards.
            own_seed = keyed_seed(self._stage.seed, "share", step, processes.index())
            with seeded(own_seed) if processes.count() > 1 else nullcontext(), processes.alone():
                for part, factor in parts:
                    with (
                        task_mode(self._stage.objective, self._model),
                        router_loss(self._stage.objective, self._model, part, factor / len(batch)),
                    ):
                        add(_TASK, factor * self._task_loss(step, part, factor) / total)
            for name, found in rows.items():
                for loss in extra_row_losses(self._stage.objective, self._model, found):
                    add(name, loss)
        for method in self._methods:
            for added in method.extra_losses(step, self._model):
                add(method.name, added)
        if self._replicas:
            self._average(self._replicas)
        means: dict[str, float] = defaultdict(float, {_TASK: 0.0})
        for name, value in processes.pooled(zip(losses, self._read(step, losses), strict=True)):
            means[name] += value / processes.count()
        return means.pop(_TASK), dict(means)

    def _read(self, step: int, losses: dict[str, Tensor]) -> list[float]:
        """The losses come to the host with each target's, so that it waits for a GPU only once."""
        device, parts = next(self._model.parameters()).device, self._parts
        pieces = [*(loss.reshape(1) for loss in losses.values()), *(terms for _, terms in parts)]
        if not pieces:
            return []
        read = torch.cat([sent(one, device) for one in pieces]).cpu().split([*map(len, pieces)])
        if step != self._done:  # otherwise a method has recomputed it, at other weights
            for (part, _), terms in zip(parts, read[len(losses) :], strict=True):
                for method in self._methods:
                    method.observe_losses(step, part, terms / part.at_targets(part.weights))
        self._done = step
        return [float(one) for one in read[: len(losses)]]

    def _in_one_pass(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        """Every pass reads all weights and writes all gradients, so one is cheaper than several."""
        owners = torch.tensor([at for at, one in enumerate(batches.values()) for _ in range(len(one))])
        sums = torch.zeros(len(batches), device=next(self._model.parameters()).device)
        ids = torch.cat(
            [one.row_ids if name == _TASK else torch.full((len(one),), -1) for name, one in batches.items()]
        )
        for part, factor in local_micro_batches(
            self._stage.objective, self._model, joined([*batches.values()])
        ):
            shares = factor / len(batches[_TASK]) * (part.row_ids < len(batches[_TASK]))
            with router_loss(self._stage.objective, self._model, part, shares):
                loss, terms = summed_loss_and_terms(self._stage.objective, self._model, part)
            (factor * loss).backward()
            host = part.on_host
            rows = host.row_ids[host.weights.nonzero()[:, 0]]  # [targets]
            sums.index_add_(0, sent(owners[rows], sums.device), factor * terms)
            self._keep(replace(host, row_ids=ids[host.row_ids]), factor, terms)
        return dict(zip(batches, sums, strict=True))

    def _has_dropout(self, rows: Batch) -> bool:
        """Noise need not come from a dropout layer, so the shortest of `rows` is also run twice."""
        if self._dropout is None:
            objective, model = self._stage.objective, self._model
            (row,) = objective.split(rows.select([int(rows.inputs["attention_mask"].sum(1).argmin())]))
            with seeded(0), torch.no_grad():
                differs = not torch.equal(objective.logits(model, row), objective.logits(model, row))
            # Behind a matrix that starts at zero, as in an adapter, dropout changes no output at first.
            layers = any(isinstance(one, nn.Dropout) and one.p and one.training for one in model.modules())
            self._dropout = layers or any(processes.gathered(differs))
        return self._dropout

    def _keep(self, part: Batch, factor: int, terms: Tensor | None) -> None:
        if factor and terms is not None:  # a dummy micro-batch has the factor 0
            self._parts.append((part.on_host, terms))

    def _task_loss(self, step: int, part: Batch, factor: int) -> Tensor:
        if not self._scalers:
            loss, terms = task_loss(self._stage.objective, self._model, part)
            self._keep(part, factor, terms)
            return loss
        prediction = self._stage.objective.predict(self._model, part)
        self._keep(part, factor, prediction.losses.detach() * part.at_targets(part.weights))
        for method in self._scalers:
            prediction = prediction.with_losses(method.scale_losses(step, part, prediction))
        return (prediction.losses * part.at_targets(part.weights)).sum()

    def _average(self, replicas: DistributedDataParallel) -> None:
        weights = replicas.module.weights
        reached = processes.summed(torch.tensor([int(weight.grad is not None) for weight in weights]))
        replicas().backward()
        # The optimiser leaves a weight with no gradient alone, and would move one whose gradient is zero.
        for weight, times in zip(weights, reached.tolist(), strict=True):
            weight.grad = weight.grad if times else None


class _Touch(nn.Module):
    """A pass that adds nothing to any gradient, and so makes DDP average them as they stand.

    No real pass can be that one: processes have different numbers of them, some have none, and a method's
    last pass is known only afterwards.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.weights = model, [weight for weight in model.parameters() if weight.requires_grad]

    def forward(self) -> Tensor:
        return 0 * torch.stack([weight.sum().float() for weight in self.weights]).sum()
