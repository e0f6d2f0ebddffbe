"""Keeping a frozen model that is seldom run in host memory, in the narrowest type that holds it exactly."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import nn

_homes: WeakKeyDictionary[nn.Module, list[tuple[torch.device, torch.dtype]]] = WeakKeyDictionary()


def offload(model: nn.Module) -> None:
    """From here on it runs only within `onloaded`."""
    _homes[model] = [(weight.device, weight.dtype) for weight in model.parameters()]
    for weight in model.parameters():
        copies = (weight.data.to(dtype) for dtype in (torch.bfloat16, torch.float16, weight.dtype))
        weight.data = next((copy for copy in copies if (copy == weight).all()), weight.data).cpu()


@contextmanager
def onloaded(model: nn.Module) -> Iterator[None]:
    """Between steps, this takes the room that gradients take within one. Any other model stays as it is."""
    if model not in _homes:
        yield
        return
    homes, stored = _homes.pop(model), [weight.data for weight in model.parameters()]
    try:
        for weight, home in zip(model.parameters(), homes, strict=True):
            weight.data = weight.data.to(*home)
        yield
    finally:
        for weight, values in zip(model.parameters(), stored, strict=True):
            weight.data = values
        _homes[model] = homes
