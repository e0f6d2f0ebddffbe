"""Temporary changes to a model's mode, device or random state, and copies that share its weights."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)

TRAINER_WRAPPERS = "forward", "_original_forward"
_RECOMPUTE = "_gradient_checkpointing_func"  # where transformers keeps it, on each block
# Where each offloaded model's weights belong.
_homes: WeakKeyDictionary[nn.Module, list[tuple[torch.device, torch.dtype]]] = WeakKeyDictionary()


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        # Transformers recomputes a layer's activations only while that layer's own flag is set.
        module.training &= torch.is_grad_enabled() and bool(getattr(module, "gradient_checkpointing", False))
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with torch.no_grad(), without_dropout(model):
        yield


def recompute_activations(model: Any) -> None:
    """Transformers 5.17 has only the second name, of which later releases warn."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


@contextmanager
def not_reentrant(model: nn.Module) -> Iterator[None]:
    """A trainer's reentrant checkpointing hides each block's weights from `autograd.grad`."""
    with ExitStack() as undo:
        for attributes in map(vars, model.modules()):
            if recompute := attributes.get(_RECOMPUTE):
                undo.callback(attributes.__setitem__, _RECOMPUTE, recompute)
                attributes[_RECOMPUTE] = partial(recompute, use_reentrant=False)
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng():
        # torch.manual_seed formats a stack trace for each absent device: 8% of a small model's step.
        (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(seed)
        yield


def inner_model(model: Any) -> Any:
    """The model under a PEFT adapter, or else the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_activated_lora(model: Any) -> bool:
    adapters = getattr(model, "peft_config", {}).values()
    return any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters)


def shared_copy(model: M) -> M:
    """A separate model on the same weight memory. Give it its own copy of a weight before changing that."""
    # A quantised weight has scales that a plain parameter would lose. It is never trained, and is shared.
    shared = {
        id(weight): nn.Parameter(weight.data, weight.requires_grad) if weight.is_floating_point() else weight
        for weight in model.parameters()
    }
    copied = copy.deepcopy(model, shared)
    # Trainers give the whole model a `forward` of their own, which would still run the original.
    for whole in copied, inner_model(copied):
        for name in () if hasattr(whole, "_hf_hook") else TRAINER_WRAPPERS:
            vars(whole).pop(name, None)
    return copied


def offload(model: nn.Module) -> None:
    """Move a frozen model to host memory, in the narrowest exact type. It then runs only in `onloaded`."""
    weights = _own_weights(model)
    _homes[model] = [(weight.device, weight.dtype) for weight in weights]
    for weight in weights:
        copies = (weight.data.to(dtype) for dtype in (torch.bfloat16, torch.float16, weight.dtype))
        weight.data = next((narrow for narrow in copies if (narrow == weight).all()), weight.data).cpu()


@contextmanager
def onloaded(model: nn.Module) -> Iterator[None]:
    """Between steps, this takes the room that gradients take within one. Any other model stays as it is."""
    if model not in _homes:
        yield
        return
    weights = _own_weights(model)
    homes, stored = _homes.pop(model), [weight.data for weight in weights]
    try:
        for weight, home in zip(weights, homes, strict=True):
            weight.data = weight.data.to(*home)
        yield
    finally:
        for weight, values in zip(weights, stored, strict=True):
            weight.data = values
        _homes[model] = homes


def _own_weights(model: nn.Module) -> list[nn.Parameter]:
    """A quantised weight is the trained model's too, and must stay where it is."""
    return [weight for weight in model.parameters() if weight.is_floating_point()]
