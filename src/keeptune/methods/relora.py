"""ReLoRA: fold the adapter into the weights now and then, and start a new one.

Each restart merges s·BA into W, draws a new A, sets B to zero, clears Adam's state for both, and warms
the learning rate up again. The outputs do not change, and k cycles can reach rank k·r. From Lialin et al.
(arXiv 2307.05695). Departures:

- They prune Adam's moments and keep its step count, which inflates the next steps. Here all of it is cleared.
- The warm-ups multiply the run's own schedule, not a cosine.
- There is no full-rank warm start: the starting model is one. Embeddings and norms train only if they
  would under plain LoRA.
"""

import math
from bisect import bisect_right

import torch
from peft.tuners import lora
from pydantic import Field
from torch import nn
from torch.optim import Optimizer

from keeptune.errors import InputError
from keeptune.models.adapters import open_for_merging
from keeptune.models.sharding import sliced_like, whole
from keeptune.seeds import keyed_seed
from keeptune.train.method import Method, MethodSettings, Stage


class ReLoRASettings(MethodSettings):
    cycles: int = Field(4, ge=1)  # adapters in all; 1 is plain LoRA
    rewarm: float = Field(0.1, ge=0, le=1)  # the share of a cycle that its warm-up takes


class ReLoRA(Method):
    name = "relora"
    Settings = ReLoRASettings
    merges = goes_first = True
    # These take the adapter for the whole update.
    conflicts = frozenset({"ewc", "l2-sp", "lines", "osf", "recadam", "weight-averaging"})
    shardable = True
    sweep = ({"cycles": 4}, {"cycles": 2}, {"cycles": 8})
    zero_strength = {"cycles": 1}
    exempt = frozenset({"full"})

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        self._layers = [layer for layer in model.modules() if isinstance(layer, lora.Linear)]
        if not self._layers:
            raise InputError("relora restarts a LoRA adapter, and this run has none. Add --lora 16.")
        if not all(layer.get_base_layer().weight.is_floating_point() for layer in self._layers):
            raise InputError("relora cannot merge into quantised weights. Leave out --4bit.")
        cycles = self.settings.cycles
        if stage.steps < cycles:
            raise InputError(
                f"relora cannot fit {cycles} cycles into {stage.steps} steps. Train for longer, or lower "
                "its setting cycles."
            )
        self._seed = stage.seed
        self._starts = [cycle * stage.steps // cycles for cycle in range(1, cycles)]
        self._rewarm = max(1, math.ceil(self.settings.rewarm * stage.steps / cycles))
        for layer in self._layers:
            open_for_merging(layer.get_base_layer().weight)
        return model

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        if restarts := bisect_right(self._starts, step):
            since = step - self._starts[restarts - 1]
            for group in optimizer.param_groups:
                group["lr"] *= min(1.0, (since + 1) / self._rewarm)

    def after_step(self, step: int, optimizer: Optimizer) -> None:
        if step + 1 in self._starts:
            self.restart(step, optimizer)

    @torch.no_grad()
    def restart(self, step: int, optimizer: Optimizer) -> None:
        generator = torch.Generator().manual_seed(keyed_seed(self._seed, self.name, step))
        for layer in self._layers:
            for adapter in layer.lora_A:
                down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
                weight = layer.get_base_layer().weight
                update = layer.scaling[adapter] * whole(up) @ whole(down)
                weight += sliced_like(update.T if layer.fan_in_fan_out else update, weight)
                bound = 1 / math.sqrt(down.shape[1])
                drawn = torch.empty(down.shape).uniform_(-bound, bound, generator=generator)
                down.copy_(sliced_like(drawn, down))
                up.zero_()
                for factor in down, up:
                    optimizer.state.pop(factor, None)
