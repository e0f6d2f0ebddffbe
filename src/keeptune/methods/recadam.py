"""RecAdam: begin by recalling the starting weights, and shift to learning as the run goes on.

    θ ← θ - η λ d - η (1 - λ) strength (θ - θ₀),    λ = sigmoid(steepness * (t / steps - midpoint))

From Chen et al. (arXiv 2004.12651); d is Adam's direction, η the learning rate, and t counts from 1.
The pull does not pass through Adam's moments, and weight decay is not annealed. Departures:

- Their t₀ and k are in steps. Here they are midpoint * steps and steepness / steps, since a fixed t₀
  can keep a short run from ever learning.
- Their pull of 5000 overshoots the starting weights at η above 2e-4, and diverges above 4e-4. The
  default is smaller, and a step never pulls further than the start.
- They leave new weights to plain Adam. Here the rule covers every trained weight, LoRA's factors included.
"""

import torch
from pydantic import Field
from scipy.special import expit
from torch import nn
from torch.optim import Optimizer

from keeptune import progress
from keeptune.methods.updates import pass_cost, starting_weights
from keeptune.train.method import Method, MethodSettings, Stage

_LEAST_LEARNING = 1e-12  # weight decay is divided by λ


class RecAdamSettings(MethodSettings):
    strength: float = Field(300.0, ge=0)  # the paper's γ
    midpoint: float = Field(0.25, ge=0, le=1)  # the share of the run at which λ is a half
    steepness: float = Field(10.0, gt=0)


class RecAdam(Method):
    name = "recadam"
    Settings = RecAdamSettings
    needs_reference = True
    conflicts = frozenset({"l2-sp"})
    shardable = True
    sweep = ({"strength": 300.0}, {"strength": 1000.0, "midpoint": 0.5}, {"strength": 100.0, "midpoint": 0.1})
    # With no pull, the annealing alone would still slow the first steps.
    zero_strength = {"strength": 0.0, "midpoint": 0.0, "steepness": 1e12}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.reference
        start = starting_weights(model, stage.reference)
        self._start = {model.get_parameter(name): weight for name, weight in start.items()}
        self._steps, self._cost = stage.steps, pass_cost(model)
        self._warned = False
        return model

    def overhead(self) -> float:
        return self._cost if self.settings.strength else 0.0

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        settings = self.settings
        learning = float(expit(settings.steepness * ((step + 1) / self._steps - settings.midpoint)))
        learning = max(learning, _LEAST_LEARNING)
        self._scheduled = [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            if pull := self._capped(group["lr"] * (1 - learning) * settings.strength):
                with torch.no_grad():
                    for weight in filter(self._start.__contains__, group["params"]):
                        weight.lerp_(self._start[weight].to(weight), pull)
            # AdamW decays by the product of these two, which stays as it was.
            group["lr"] *= learning
            group["weight_decay"] /= learning

    def after_step(self, step: int, optimizer: Optimizer) -> None:
        for group, (lr, decay) in zip(optimizer.param_groups, self._scheduled, strict=True):
            group["lr"], group["weight_decay"] = lr, decay

    def _capped(self, pull: float) -> float:
        if pull > 1 and not self._warned:
            self._warned = True
            progress.warn(
                "At this learning rate recadam would pull the weights past their start, so it stops there, "
                "and each such step undoes all before it. Keep its strength times --lr below 1."
            )
        return min(pull, 1.0)
