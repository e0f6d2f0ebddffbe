"""UCL: weights are Gaussian, with one spread σ for each unit, and those of a certain unit change least.

    strength · [ ½ ‖Λ ⊙ Δμ‖² + σ₀² ‖(μ′ / σ′)² ⊙ Δμ‖₁ ] + β/2 · mean[ (σ/σ′)² − ln (σ/σ′)² + σ² − ln σ² ]

A prime marks the value after the last task, and Λᵢⱼ = σ₀ / min(σ′ of the unit that the weight feeds, σ′ of
the unit that it reads). From Ahn et al. (arXiv 1905.11614). Departures:

- Only the adapters are Gaussian. Their biases are tied to their unit's σ.
- The first task has no term in Δμ, and the term in σ is a mean over units, so β need not follow their number.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from keeptune.jobs.tasks.methods.base import TaskMethod
from keeptune.jobs.tasks.records import Mode
from keeptune.train.method import MethodSettings

_SPREADS = "ucl_spreads"
_RATE = 20.0  # ln σ is stored over this, so that it moves that many times as fast as a weight


class UCLSettings(MethodSettings):
    strength: float = Field(1.0, ge=0)
    beta: float = Field(0.03, ge=0)
    spread: float = Field(0.003, gt=0)  # σ₀


class UCL(TaskMethod):
    name = "ucl"
    Settings = UCLSettings
    encoders: ClassVar[tuple[Mode, ...]] = ("adapter", "frozen")

    def begin(self) -> None:
        self._layers = [layer for plugin in self.model.plugins for layer in (plugin.up, plugin.down)]
        self._last = [
            self.memory.get(str(index), torch.full((layer.out_features,), self.settings.spread)).to(
                self.model.device
            )
            for index, layer in enumerate(self._layers)
        ]
        self._means = [(layer.weight.detach().clone(), layer.bias.detach().clone()) for layer in self._layers]
        self._logs = nn.ParameterList(spread.log() / _RATE for spread in self._last)
        setattr(self.model, _SPREADS, self._logs)  # for the optimiser to find
        self._hooks = [
            layer.register_forward_hook(partial(self._sample, index))
            for index, layer in enumerate(self._layers)
        ]

    def _spread(self, index: int) -> Tensor:
        return (_RATE * self._logs[index]).exp()

    def _sample(self, index: int, layer: Any, arguments: Any, output: Tensor) -> Tensor:
        if not layer.training:
            return output
        return output + self._spread(index) * (arguments[0] @ torch.randn_like(layer.weight).T)

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        first = self.settings.spread
        for index, (layer, last, (mean, bias)) in enumerate(
            zip(self._layers, self._last, self._means, strict=True)
        ):
            spread = self._spread(index)
            ratio = (spread / last).square()
            yield self.settings.beta / 2 * (ratio - ratio.log() + spread.square() - 2 * spread.log()).mean()
            if self.stage.task:
                read = (
                    self._last[index - 1] if index % 2 else None
                )  # an adapter's second layer reads its first
                moved = ((layer.bias - bias) * first / last).square().sum() / 2
                yield self.settings.strength * (
                    moved + mean_penalty(layer.weight - mean, mean, last, read, first)
                )

    def end_stage(self, model: nn.Module) -> None:
        self.memory = {str(index): self._spread(index).detach().cpu() for index in range(len(self._layers))}
        for hook in self._hooks:
            hook.remove()
        delattr(self.model, _SPREADS)


def mean_penalty(change: Tensor, mean: Tensor, fed: Tensor, read: Tensor | None, first: float) -> Tensor:
    least = fed[:, None] if read is None else torch.minimum(fed[:, None], read)
    return (first / least * change).square().sum() / 2 + first**2 * (
        (mean / fed[:, None]).square() * change
    ).abs().sum()
