"""Sharpness-aware steps: move by the gradient at the worst point nearby.

    g = ∇L(θ + radius · ∇L(θ) / ‖∇L(θ)‖)

From Foret et al. (arXiv 2010.01412). A step costs twice as much. L holds whatever other methods add to the
loss, and the norm runs over all trained weights together.
"""

from collections.abc import Callable

import torch
from pydantic import Field
from torch import nn

from keeptune.train.method import Method, MethodSettings, Stage


class SAMSettings(MethodSettings):
    radius: float = Field(0.05, ge=0)


class SAM(Method):
    name = "sam"
    copies = 1
    Settings = SAMSettings
    goes_first = True  # it replaces the gradients, and with them what another method did to them
    sweep = ({"radius": 0.05}, {"radius": 0.2}, {"radius": 0.01})
    zero_strength = {"radius": 0.0}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        self._tokens = stage.language.tokens_per_step if stage.language else 0
        return model

    def overhead(self) -> float:
        return self._tokens if self.settings.radius else 0.0

    def adjust_gradients(self, step: int, model: nn.Module, recompute: Callable[[], object]) -> None:
        gradients = {weight: weight.grad for weight in model.parameters() if weight.grad is not None}
        norm = float(nn.utils.get_total_norm(list(gradients.values())))
        if not (self.settings.radius and 0 < norm < torch.inf):
            return
        # Taking the nudge off again would leave a rounding error, so the weights themselves are kept.
        here = {weight: weight.data for weight in gradients}
        for weight, gradient in gradients.items():
            weight.data = weight.data.add(gradient, alpha=self.settings.radius / norm)
        del gradients
        try:
            recompute()
        finally:
            for weight, data in here.items():
                weight.data = data
