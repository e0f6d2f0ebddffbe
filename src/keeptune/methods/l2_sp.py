"""L2-SP: penalise the distance from the starting weights.

    loss = task loss + strength / 2 * Σ (θ - θ₀)²

From Li, Grandvalet and Davoine (arXiv 1802.01483). The penalty is part of the loss, so Adam rescales it
with the task's gradient. Departures:

- They decay a new head towards zero. Here every trained weight is held to where it began.
- Under LoRA, θ - θ₀ is the adapter's product, so the penalty is that of the merged model.
"""

from collections.abc import Iterator

from pydantic import Field
from torch import Tensor, nn

from keeptune.methods.updates import Update
from keeptune.train.method import Method, MethodSettings, Stage

_PASSES = 5  # over the weights: the difference, its square, their sum, the gradient, and adding that


class L2SPSettings(MethodSettings):
    strength: float = Field(0.03, ge=0)


class L2SP(Method):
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
        return _PASSES * self._update.pass_cost if self.settings.strength else 0.0

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        if not (strength := self.settings.strength * self.pressure):
            return
        for _, difference in self._update.differences():
            yield strength / 2 * difference.square().sum()
        for layer in self._update.low_rank.values():
            yield strength / 2 * layer.squared_norm()
