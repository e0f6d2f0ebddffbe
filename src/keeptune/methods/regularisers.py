"""General regularisers, which need neither old data nor the starting model."""

from collections.abc import Callable
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from keeptune.models.modes import inner_model
from keeptune.train.method import Method, MethodSettings, Stage


class DropoutSettings(MethodSettings):
    rate: float = Field(0.05, ge=0, lt=1)


class Dropout(Method):
    """Dropout for any model, since most language models now have none to turn on.

    It drops the outputs of every linear layer in the model's body, after any adapter has added its part. The
    saved model and its config are as they would be without it.
    """

    name = "dropout"
    Settings = DropoutSettings
    shardable = True
    takes_pairs = False  # they are read without dropout
    sweep = ({"rate": 0.05}, {"rate": 0.02}, {"rate": 0.1})
    zero_strength = {"rate": 0.0}
    exempt = frozenset({"accumulation"})  # the masks are drawn a micro-batch at a time

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        layers = _linear_layers(inner_model(model).base_model) if self.settings.rate else []
        self._hooks = [layer.register_forward_hook(self._drop) for layer in layers]
        return model

    def _drop(self, layer: nn.Module, _: object, output: Tensor) -> Tensor:
        return functional.dropout(output, self.settings.rate, layer.training)

    def end_stage(self, model: nn.Module) -> None:
        for hook in self._hooks:
            hook.remove()


def _linear_layers(module: Any) -> list[nn.Module]:
    if isinstance(getattr(module, "base_layer", module), nn.Linear | Conv1D):
        return [module]
    return [layer for child in module.children() for layer in _linear_layers(child)]


class SAMSettings(MethodSettings):
    radius: float = Field(0.05, ge=0)


class SAM(Method):
    """Sharpness-aware steps: move by the gradient at the worst point nearby.

        g = ∇L(θ + radius · ∇L(θ) / ‖∇L(θ)‖)

    From Foret et al. (arXiv 2010.01412). A step costs twice as much. L holds whatever other methods add to
    the loss, and the norm runs over all trained weights together.
    """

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
