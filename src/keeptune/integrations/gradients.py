"""Showing methods a trainer's gradients as keeptune's own loop has them: unscaled, and in fp32."""

import math
from typing import Any

import torch
from torch import nn


class Gradients:
    """The scaler allows one unscaling a step, and the trainer's clipping needs that. So the scale is
    taken out by hand and put back, which is exact: it is a power of two."""

    def __init__(self, model: nn.Module, scaler: Any) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._scaler = scaler
        self._scale = scaler.get_scale() if scaler else 1.0
        self.overflowed = False  # the scaler is going to skip this step

    def to_plain(self) -> None:
        for weight in self._present():
            if torch.finfo(weight.dtype).bits < 32:
                weight.grad_dtype = None  # lets a gradient be wider than its weight
                weight.grad = weight.grad.float()
        if not self._scaler:
            return
        gradients = [weight.grad for weight in self._present()]
        self.overflowed |= not torch.nn.utils.get_total_norm(gradients, math.inf).isfinite()
        for gradient in gradients:
            # A method may do its setting up in this step, so it is still called, but with nothing
            # that could poison its state.
            gradient.zero_() if self.overflowed else gradient.div_(self._scale)

    def to_trainers(self) -> None:
        for weight in self._present():
            if self._scaler:
                weight.grad.fill_(math.inf) if self.overflowed else weight.grad.mul_(self._scale)
            weight.grad = weight.grad.to(weight.dtype)
        for weight in self._weights:
            if weight.grad_dtype is None:
                weight.grad_dtype = weight.dtype

    def _present(self) -> list[Any]:
        return [weight for weight in self._weights if weight.grad is not None]
