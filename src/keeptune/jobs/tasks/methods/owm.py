"""OWM: a layer may change only along the inputs that earlier tasks did not give it.

    ΔW ← ΔW · P,    P = α (C + α I)⁻¹

C is the sum over earlier tasks of the inputs' second moment, and α is `alpha` times its mean eigenvalue. From
Zeng et al. (arXiv 1810.01256). Departures:

- P is solved for once a task, from every token. They update it recursively, from each batch's mean input.
- The step that Adam took is projected, since Adam would turn a projected gradient back.
- After the first task, shared weights that are not a linear layer's matrix stay fixed.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune.jobs.tasks.methods.base import TaskMethod
from keeptune.models.modes import evaluating
from keeptune.train.method import MethodSettings


class OWMSettings(MethodSettings):
    alpha: float = Field(0.1, gt=0)


class OWM(TaskMethod):
    name = "owm"
    Settings = OWMSettings

    def begin(self) -> None:
        body, shared = self.model.body, self.model.body.shared()
        self._layers = {
            name: layer
            for name, layer in body.named_modules()
            if isinstance(layer, nn.Linear) and f"{name}.weight" in shared
        }
        self._projections = {
            name: projection(moment, self.settings.alpha).to(self.model.device)
            for name, moment in self.memory.items()
        }
        self._start = {name: self._layers[name].weight.detach().clone() for name in self.memory}
        for name, weight in shared.items() if self.memory else ():
            weight.requires_grad_(name.removesuffix(".weight") in self._layers)

    @torch.no_grad()
    def after_step(self, step: int, optimizer: Optimizer) -> None:
        for name, before in self._start.items():
            weight = self._layers[name].weight
            weight.copy_(before.addmm_(weight - before, self._projections[name]))

    def end_stage(self, model: nn.Module) -> None:
        sums: dict[str, Tensor] = {}
        counts = dict.fromkeys(self._layers, 0)

        def add(name: str, real: Tensor, _: nn.Module, arguments: Any) -> None:
            inputs = arguments[0].float()
            inputs = inputs[real[:, : inputs.shape[1]]]  # a plug-in after the encoder has one position
            sums[name], counts[name] = sums.get(name, 0) + inputs.T @ inputs, counts[name] + len(inputs)

        for part in self.stage.objective.split(self.stage.rows):
            with ExitStack() as hooks, evaluating(model):
                for name, layer in self._layers.items():
                    hooks.enter_context(
                        layer.register_forward_pre_hook(
                            partial(add, name, part.inputs["attention_mask"].bool())
                        )
                    )
                self.stage.objective.logits(model, part)
        for name, total in sums.items():
            self.memory[name] = self.memory.get(name, 0) + total.float().cpu() / counts[name]


def projection(moment: Tensor, alpha: float) -> Tensor:
    floor = alpha * moment.diagonal().mean().clamp(min=1e-12)
    return floor * torch.linalg.inv(moment + floor * torch.eye(len(moment)))
