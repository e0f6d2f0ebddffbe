"""A higher rate for the rows of a classifier's head that are new. It joins the stack when labels are added.

At a rate that suits pretrained weights, a new label's logit needs thousands of steps to pass the old ones.
The encoder learns to make the old ones unsure instead, which lowers the loss and gets no row right.
"""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune.models.heads import head_of
from keeptune.models.sharding import sliced_like
from keeptune.train.method import Method, Stage

_RATE_TIMES_WIDTH = 4.0
_BIAS_RATE = 0.25  # it starts 3 below the others


class NewLabels(Method):
    name = "new-labels"
    shardable = True

    def __init__(self, old: int, labels: int, lr: float) -> None:
        """The `old` labels come first. `lr` is the run's peak rate."""
        super().__init__()
        self._old, self._labels, self._lr = old, labels, lr

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        head = head_of(model, self._labels)
        self._factors: dict[Tensor, Tensor] = {}
        for weight in head.parameters():
            factors = torch.ones(weight.shape, device=weight.device)
            rate = _BIAS_RATE if weight is head.bias else _RATE_TIMES_WIDTH / head.in_features
            factors[self._old :] = max(1.0, rate / self._lr)
            self._factors[weight] = sliced_like(factors, weight)
        return model

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        self._before = {weight: weight.detach().clone() for weight in self._factors}

    @torch.no_grad()
    def after_step(self, step: int, optimizer: Optimizer) -> None:
        for weight, before in self._before.items():
            weight.add_((weight - before) * (self._factors[weight] - 1))
