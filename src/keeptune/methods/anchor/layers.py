"""A model's trained linear layers: their weights, and the second moments of their inputs on a batch."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from keeptune import processes
from keeptune.inputs.batch import Batch
from keeptune.models.modes import evaluating
from keeptune.models.objectives import CausalLM, Objective
from keeptune.models.sharding import is_sharded, own_rows, sliced_like, whole

_MICRO_BATCH_TOKENS = 512
_NARROWEST = 16  # inputs; with fewer, a layer has no directions to spare


@dataclass(frozen=True)
class _Layer:
    source: nn.Module  # whose arguments give the layer's inputs
    width: int
    experts: int = 0  # if each has inputs of its own, and so its own directions


def linear_layers(model: Any) -> dict[str, _Layer]:
    """Those that are trained, LoRA's included. A stack of experts goes by the name of its weight."""
    layers: dict[str, tuple[Any, str]] = {}  # the source of each, and the name of its weight there
    for name, module in model.named_modules():
        if isinstance(module, ParamWrapper):
            # PEFT adds this adapter to the weight, and never runs its layers.
            source = module.get_base_layer()
            factors = {f"{name}.lora_A.{adapter}": module.parameter_name for adapter in module.lora_A}
            layers |= {path: (source, own) for path, own in factors.items()}
        elif _has_experts(module):
            stacks = (own for own, weight in module.named_parameters(recurse=False) if weight.ndim == 3)
            layers |= {f"{name}.{own}": (module, own) for own in stacks}
        elif isinstance(module, nn.Linear | Conv1D) or _is_router(module):
            layers.setdefault(name, (module, "weight"))
    found = {}
    for name, (source, own) in layers.items():
        weight, transposed = weight_of(model, name)
        width = weight.shape[-2 if transposed else -1]
        known = own == "weight" or _has_experts(source)
        if known and weight.requires_grad and width >= _NARROWEST:
            found[name] = _Layer(source, width, len(source.down_proj) if own == "down_proj" else 0)
    return found


def _has_experts(module: nn.Module) -> bool:
    """In the form that transformers gives nearly all of them, which `_expert_inputs` relies on."""
    return hasattr(module, "has_gate") and hasattr(module, "down_proj")


def _is_router(module: nn.Module) -> bool:
    return hasattr(module, "top_k") and getattr(module._parameters.get("weight"), "ndim", 0) == 2


def weight_of(model: nn.Module, name: str) -> tuple[Tensor, bool]:
    """And whether its last two dimensions are [inputs, outputs]."""
    path, _, own = name.rpartition(".")
    parent: Any = model.get_submodule(path)
    found = getattr(parent, own)
    return (
        (found, parent.is_transposed)
        if isinstance(found, Tensor)
        else (found.weight, isinstance(found, Conv1D))
    )


def add_products(
    model: nn.Module,
    objective: Objective,
    parts: list[tuple[Batch, bool]],
    totals: dict[str, Tensor],
    bases: dict[str, Tensor],
    advance: Callable[[int], object],
) -> None:
    """Add XᵀX to the total of each layer that reads X [tokens, inputs]; times its basis, if it has one."""
    layers = linear_layers(model)
    for part, counts in parts:
        mask = part.inputs["attention_mask"]
        with ExitStack() as hooks, evaluating(model):
            for name, total in totals.items() if counts else ():
                add = partial(_add_product, total, bases.get(name), mask)
                hooks.enter_context(layers[name].source.register_forward_pre_hook(add, with_kwargs=True))
            # No logits are wanted, so the head is given as little as can be.
            first_only = torch.zeros_like(part.weights)
            first_only[0, 0] = 1
            objective.logits(model, part.with_weights(first_only))
        advance(1)


def own_parts(objective: Objective, model: nn.Module, batch: Batch) -> list[tuple[Batch, bool]]:
    """This process's micro-batches, and whether each counts or only keeps a sharded model in step.

    A shared prefix is read, and so counted, once in each micro-batch. So the split must depend neither on
    the free memory nor on the number of processes.
    """
    if isinstance(objective, CausalLM):
        objective = replace(objective, micro_batch_tokens=_MICRO_BATCH_TOKENS)
    parts = objective.split(batch)
    own = [(part, True) for part in parts[processes.index() :: processes.count()]]
    lacking = math.ceil(len(parts) / processes.count()) - len(own)
    return own + [(parts[-1], False)] * lacking * is_sharded(model)


@contextmanager
def own_outputs(stored: Tensor, transposed: bool, directions: Tensor) -> Iterator[Tensor]:
    """[outputs, inputs] or [experts, outputs, inputs], to change in place."""
    # A sharded tensor is cut along its first dimension. An output needs all its inputs, and an expert its D.
    gathered = directions.ndim == 3 or (transposed and stored.ndim == 2)
    with torch.no_grad():
        values = whole(stored) if gathered else own_rows(stored)
        by_input = values.mT if transposed else values
        # LoRA keeps the rows of all experts in one matrix.
        yield by_input.unflatten(0, (len(directions), -1)) if directions.ndim > values.ndim else by_input
        if gathered:
            stored.copy_(sliced_like(values, stored))


def _add_product(
    product: Tensor, basis: Any, mask: Tensor, source: nn.Module, given: Any, named: dict[str, Any]
) -> None:
    arguments = [*given, *named.values()]
    inputs = arguments[0].flatten(0, -2)  # [tokens, inputs]
    real = mask.flatten().bool() if len(inputs) == mask.numel() else slice(None)
    if product.ndim == 2:
        parts = [(product, basis, inputs[real])]
    else:
        parts = [*zip(product, basis, _expert_inputs(source, inputs[real], arguments[1][real]), strict=True)]
    with torch.autocast(inputs.device.type, enabled=False):
        for total, vectors, own in parts:
            total.addmm_(own.float().T, own.float() if vectors is None else own.float() @ vectors)


def _expert_inputs(experts: Any, hidden: Tensor, chosen: Tensor) -> Iterator[Tensor]:
    """[tokens, inputs] of each expert's second layer, for those tokens that it was `chosen` for."""
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    for index, weight in enumerate(getattr(experts, name)):
        wide = hidden[(chosen == index).any(1)].to(weight) @ (weight if experts.is_transposed else weight.T)
        wide = wide + getattr(experts, f"{name}_bias")[index] if experts.has_bias else wide
        yield experts._apply_gate(wide) if experts.has_gate else experts.act_fn(wide)
