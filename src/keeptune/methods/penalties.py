"""Penalties on the distance from the starting weights: L2-SP, and EWC, which weighs it by importance."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from pydantic import Field
from torch import Tensor, nn

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch
from keeptune.methods.anchor.replay import UsesOldText
from keeptune.methods.updates import Update
from keeptune.models.modes import not_reentrant, without_dropout
from keeptune.models.objectives import Objective
from keeptune.train.method import Method, MethodSettings, Stage

_L2_PASSES = 5  # over the weights: the difference, its square, their sum, the gradient, and adding that
_EWC_PASSES = 7  # over the weights, a step: those of L2-SP, and the product with F there and back
_FISHER_COST = 1.5  # of a token, in trained tokens: rows go singly, and each one's gradient is squared


class L2SPSettings(MethodSettings):
    strength: float = Field(0.03, ge=0)


class L2SP(Method):
    """L2-SP: penalise the distance from the starting weights.

        loss = task loss + strength / 2 * Σ (θ - θ₀)²

    From Li, Grandvalet and Davoine (arXiv 1802.01483). The penalty is part of the loss, so Adam rescales it
    with the task's gradient. Departures:

    - They decay a new head towards zero. Here every trained weight is held to where it began.
    - Under LoRA, θ - θ₀ is the adapter's product, so the penalty is that of the merged model.
    """

    name = "l2-sp"
    Settings = L2SPSettings
    needs_reference = True
    steerable = True
    shardable = True
    sweep = ({"strength": 0.03}, {"strength": 0.3}, {"strength": 0.003})
    zero_strength = {"strength": 0.0}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.reference
        self._update = Update(model, stage.reference)
        return model

    def overhead(self) -> float:
        return _L2_PASSES * self._update.pass_cost if self.settings.strength else 0.0

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        if not (strength := self.settings.strength * self.pressure):
            return
        for _, difference in self._update.differences():
            yield strength / 2 * difference.square().sum()
        for layer in self._update.low_rank.values():
            yield strength / 2 * layer.squared_norm()


class EWCSettings(MethodSettings):
    strength: float = Field(300.0, ge=0)
    tokens: int = Field(4096, ge=8)  # of old text, to estimate F from
    data: str | None = None  # the user's old text, in place of samples


class EWC(UsesOldText):
    """Elastic weight consolidation: hold each weight to its start, as firmly as old text depends on it.

        loss = task loss + strength / 2 * Σ F (θ - θ₀)²
        F = Σ over examples of (gradient of the example's summed loss at θ₀)² / the number of targets

    From Kirkpatrick et al. (arXiv 1612.00796). Each example's gradient is squared before any are added, since
    those of a trained model cancel. Departures:

    - An example is a crop of text (`anchor/replay.py`), and F is per token, as the task loss is.
    - Without `data`, the starting model writes the text, so F estimates the true Fisher information. With
      `data`, the targets are the file's, which gives the empirical Fisher. So does a classifier, whose rows
      come labelled.
    - Under LoRA, F belongs to the adapted weights and θ - θ₀ is the adapter's product; the Fisher of LoRA's
      own first factor is zero at the start. Only F's row and column sums are kept, and their outer product
      stands for it, because the whole would be as large as the model.
    """

    name = "ewc"
    copies = 1
    Settings = EWCSettings
    steerable = True
    # By estimate F averages 1e-5 to 5e-5 in a small language model, so these pull about as l2-sp's do.
    sweep = ({"strength": 1000.0}, {"strength": 10000.0}, {"strength": 100.0})
    zero_strength = {"strength": 0.0}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.reference
        self._stage = stage
        self._update = Update(model, stage.reference)
        if not all(layer.frozen.is_floating_point() for layer in self._update.low_rank.values()):
            raise InputError("ewc needs gradients of the base weights, which are quantised. Use l2-sp.")
        # All the text is read at once, as in a stage of one step.
        self._replay = self.old_text(replace(stage, steps=1), self.settings.tokens)
        self._fisher: dict[str, Tensor] = {}
        return model

    def overhead(self) -> float:
        once = _FISHER_COST * self.settings.tokens + self._replay.overhead()
        return (
            _EWC_PASSES * self._update.pass_cost + once / self._stage.steps if self.settings.strength else 0.0
        )

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        if self.settings.strength and not self._fisher:
            # This is the first step, so the weights are still those of the starting model.
            self._fisher = estimate_fisher(model, self._update, self._stage.objective, self._replay.batch(0))
        if strength := self.settings.strength * self.pressure:
            for term in weighted_squares(self._update, self._fisher):
                yield strength / 2 * term

    def state(self) -> dict[str, Tensor]:
        return self._fisher

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._fisher = state


def weighted_squares(update: Update, fisher: dict[str, Tensor]) -> Iterator[Tensor]:
    """Σ F (θ - θ₀)², a weight at a time."""

    def beside(weight: Tensor, name: str) -> Tensor:
        fisher[name] = fisher[name].to(weight.device)  # a checkpoint's are on the CPU
        return fisher[name]

    for name, difference in update.differences():
        yield (beside(difference, name) * difference.square()).sum()
    for name, layer in update.low_rank.items():
        by_output, by_input = beside(layer.up, name).split([len(layer.up), layer.down.shape[1]])
        yield layer.squared_norm(by_output, by_input / by_input.sum().clamp(min=1e-30))


def estimate_fisher(
    model: nn.Module, update: Update, objective: Objective, batch: Batch
) -> dict[str, Tensor]:
    """F for each dense weight. For an adapted one, F's sum for each output, and then for each input.

    Each row of `batch` is an example. The model's own gradients are left as they are.
    """
    fisher = {name: torch.zeros_like(weight, dtype=torch.float32) for name, weight in update.dense.items()}
    with ExitStack() as undo:
        for name, weight in update.dense.items():
            undo.enter_context(weight.register_hook(partial(_add_square, fisher[name])))
        for name, layer in update.low_rank.items():
            fisher[name] = layer.up.new_zeros(sum(layer.frozen.shape), dtype=torch.float32)
            undo.callback(layer.frozen.requires_grad_, layer.frozen.requires_grad)
            add = partial(_add_margins, fisher[name], layer.transposed)
            undo.enter_context(layer.frozen.requires_grad_(True).register_hook(add))
        weights = [*update.dense.values(), *(layer.frozen for layer in update.low_rank.values())]
        undo.enter_context(without_dropout(model))
        undo.enter_context(not_reentrant(model))
        with progress.bar("Finding the weights that matter", len(batch)) as advance:
            for row in range(len(batch)):
                (example,) = objective.split(batch.select([row]))
                losses = objective.predict(model, example).losses
                loss = (losses * example.weights[example.weights != 0]).sum()
                torch.autograd.grad(loss, weights, allow_unused=True)
                advance(1)
    targets = float(batch.weights.sum()) or 1.0
    return {name: total.div_(targets) for name, total in fisher.items()}


def _add_square(total: Tensor, gradient: Tensor) -> Tensor:
    total.addcmul_(gradient, gradient)
    return _discarded(gradient)


def _add_margins(total: Tensor, transposed: bool, gradient: Tensor) -> Tensor:
    square = (gradient.T if transposed else gradient).float().square()  # [outputs, inputs]
    total += torch.cat([square.sum(1), square.sum(0)])
    return _discarded(gradient)


def _discarded(gradient: Tensor) -> Tensor:
    """A zero that takes no memory, so that the gradients of the whole model are never held at once."""
    return gradient.new_zeros(()).expand_as(gradient)
