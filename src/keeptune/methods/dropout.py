"""Dropout for any model, since most language models now have none to turn on.

It drops the outputs of every linear layer in the model's body, after any adapter has added its part. The
saved model and its config are as they would be without it.
"""

from typing import Any

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from keeptune.models.modes import inner_model
from keeptune.train.method import Method, MethodSettings, Stage


class DropoutSettings(MethodSettings):
    rate: float = Field(0.05, ge=0, lt=1)


class Dropout(Method):
    name = "dropout"
    Settings = DropoutSettings
    shardable = True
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
