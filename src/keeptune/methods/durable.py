"""Learning that outlasts later training: the anchor, with a large update where it would keep a small one.

Without the KL, a model learns to expect the new data everywhere, and any later text takes that back. What
is left is worn away by the later steps, and a larger update takes longer to wear. So nothing is trimmed, and
the default learning rate is tripled. Damping makes that safe: it keeps the update out of the directions that
ordinary text uses, which are also those that later training moves most.

With `ahead`, the new data is also learned where such training would lead:

    loss = the anchor's loss at θ + ahead * task loss at θ + δ
    δ ← (1 - 1 / horizon) δ - pace * lr * g / √v

Here g is the gradient, at θ + δ, of the ordinary loss on the anchor's old text, v is the running mean of g²,
and lr is the peak learning rate. So δ is what the last `horizon` steps of unrelated training would have done.
It is never applied permanently, and no gradient flows through it. The second loss reads every other row or
pair of the step, which halves its cost.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune import processes
from keeptune.errors import InputError
from keeptune.methods.anchor import Anchor, AnchorSettings
from keeptune.methods.updates import pass_cost
from keeptune.models.modes import not_reentrant, without_dropout
from keeptune.models.objectives import (
    denominator,
    local_micro_batches,
    local_task_losses,
    row_groups,
    summed_loss,
)
from keeptune.train.method import Stage, with_fixed_weights

_BETA2, _EPSILON = 0.95, 1e-8
_PASSES = 10  # over the weights, a step
# The second loss would train on the tokens and rows that these leave out.
_CHOOSERS = frozenset({"eaft", "flow", "rho-1", "skip-unforgettable"})


class DurableSettings(AnchorSettings):
    trim: float = Field(0.0, ge=0, lt=1)
    ahead: float = Field(0.0, ge=0)  # the weight of the second loss
    pace: float = Field(0.2, gt=0)  # the simulated training's learning rate, over the run's
    horizon: int = Field(50, ge=1)  # in steps

    @model_validator(mode="before")
    @classmethod
    def _its_settings_turn_the_look_ahead_on(cls, values: Any) -> Any:
        return {"ahead": 1.0} | values if {"pace", "horizon"} & set(values) else values


class Durable(Anchor):
    name = "durable"
    Settings = DurableSettings
    # It holds the anchor already. The others replace the weights that δ belongs to.
    conflicts = frozenset({"anchor", "osf", "relora"}) | _CHOOSERS
    lr_factor = 3.0
    shardable = False
    sweep = ({}, {"strength": 4.0}, {"ahead": 1.0})
    zero_strength = {"strength": 0.0, "ahead": 0.0}

    def __init__(self, settings: DurableSettings | None = None) -> None:
        super().__init__(settings)
        # δ and v; and in a step θ + δ, a gradient there, and the sum of those.
        self.copies = 5 if self.settings.ahead else 0

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        self._model = super().prepare(model, stage)
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._weights = trained if self.settings.ahead else {}
        if any(weight.element_size() < 4 for weight in self._weights.values()):
            raise InputError(
                "durable's look ahead is too small a change for 16-bit weights. Load the trained weights "
                "in float32; the trainer's bf16=True still gives 16-bit products."
            )
        self._drift = {name: torch.zeros_like(weight) for name, weight in self._weights.items()}
        self._squares = {name: torch.zeros_like(weight) for name, weight in self._weights.items()}
        return model

    def overhead(self) -> float:
        assert self._stage.language
        own = self._stage.language.tokens_per_step / 2 + self._tokens + _PASSES * pass_cost(self._model)
        return super().overhead() + (own if self.settings.ahead else 0.0)

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        if not self.settings.ahead:
            return
        batch = with_fixed_weights(self._stage.batches(step), self._stage, model)
        batch = batch.select([row for group in row_groups(self._objective, batch)[::2] for row in group])
        scale = self.settings.ahead / denominator(self._objective, batch)
        with self._drifted():
            yield from local_task_losses(self._objective, model, batch, scale)

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        super().before_step(step, optimizer)
        if not self.settings.ahead:
            return
        rates = _peak_rates(optimizer)
        for name, gradient in self._later_gradients(step).items():
            squares = self._squares[name].mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
            size = (squares / (1 - _BETA2 ** (step + 1))).sqrt_().add_(_EPSILON)
            lr = self.settings.pace * rates.get(self._weights[name], 0.0)
            self._drift[name].mul_(1 - 1 / self.settings.horizon).addcdiv_(gradient, size, value=-lr)

    def _later_gradients(self, step: int) -> dict[str, Tensor]:
        """The model's own gradients, which the optimiser is about to use, are left as they are."""
        model, batch = self._model, self._replay.batch(self._turn(step))
        weights = list(self._weights.values())
        totals = [torch.zeros_like(weight) for weight in weights]
        with self._drifted(), torch.enable_grad(), without_dropout(model), not_reentrant(model):
            for part, _ in local_micro_batches(self._objective, model, batch):
                loss = summed_loss(self._objective, model, part) / (float(batch.weights.sum()) or 1.0)
                found = torch.autograd.grad(loss, weights, materialize_grads=True)
                for total, gradient in zip(totals, found, strict=True):
                    total += gradient
        return dict(zip(self._weights, map(processes.summed, totals), strict=True))

    @contextmanager
    def _drifted(self) -> Iterator[None]:
        # Taking δ off again would leave a rounding error, so the weights themselves are kept.
        here = {name: weight.data for name, weight in self._weights.items()}
        try:
            for name, weight in self._weights.items():
                weight.data = here[name] + self._drift[name]
            yield
        finally:
            for name, weight in self._weights.items():
                weight.data = here[name]

    def _own_state(self) -> dict[str, Tensor]:
        kinds = {"drift": self._drift, "squares": self._squares}
        return {f"{kind}/{name}": one for kind, tensors in kinds.items() for name, one in tensors.items()}

    def state(self) -> dict[str, Tensor]:
        return super().state() | self._own_state()

    def load_state(self, state: dict[str, Tensor]) -> None:
        for key, tensor in self._own_state().items():
            tensor.copy_(state.pop(key))
        super().load_state(state)


def _peak_rates(optimizer: Optimizer) -> dict[Tensor, float]:
    """A group's "lr" follows the schedule. The peak is a scheduler's "initial_lr", or else the default."""
    rates: dict[Tensor, Any] = {
        weight: group.get("initial_lr", optimizer.defaults.get("lr"))
        for group in optimizer.param_groups
        for weight in group["params"]
    }
    if None in rates.values():
        raise InputError("durable paces itself by the learning rate. Give the optimiser one, as lr.")
    return rates
