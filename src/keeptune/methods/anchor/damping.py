"""Steering gradients away from the input directions that ordinary text uses most.

A linear layer's inputs on ordinary text lie mostly along a few directions, so an update along those
changes every prediction at once: it is the quickest way to fit new data, and to forget. With U and
λ the top k eigenvectors and eigenvalues of the inputs' second moment, each gradient G becomes

    G - G U diag(1 - sqrt(λ_k / λ)) Uᵀ

which scales those directions down to the level of the k-th. Adam then restores the step's size, so
learning continues in the directions that only the new data uses. Adam scales each entry separately, though,
which turns part of the step back into those directions. `damped_step` removes that part too.

A block's experts share the directions of their first layer, whose inputs lie in one space. For the second
layer, each expert has its own.
"""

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

from keeptune import processes, progress
from keeptune.inputs.batch import Batch
from keeptune.methods.updates import is_unused_factor
from keeptune.models.modes import evaluating
from keeptune.models.objectives import CausalLM, Objective
from keeptune.models.sharding import is_sharded, own_rows, sliced_like, whole

PASSES = 2
_MICRO_BATCH_TOKENS = 512
_SPARE_DIRECTIONS = 16  # the last few directions of an iterated subspace are poor
_EXPERT_DIRECTIONS = 16  # an expert reads few of the tokens, too few to show more
_MOST_OF_THE_WIDTH = 8  # at most one direction in this many is damped


@dataclass(frozen=True)
class _Layer:
    source: nn.Module  # whose arguments give the layer's inputs
    width: int
    experts: int = 0  # if each has inputs of its own, and so its own directions


def damped_layers(model: Any) -> dict[str, _Layer]:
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
        if known and weight.requires_grad and width >= 2 * _MOST_OF_THE_WIDTH:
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


def fit_damping(
    model: nn.Module, objective: Objective, batch: Batch, directions: int, seed: int
) -> dict[str, Tensor]:
    """For each layer that the batch reaches, D [inputs, k] such that the gradient loses G D Dᵀ.

    Subspace iteration, with a pass over the batch for each product: neither the activations nor
    an [inputs, inputs] matrix is ever held.
    """
    layers, generator = damped_layers(model), torch.Generator().manual_seed(seed)
    bases, most = {}, {}
    for name, layer in layers.items():
        most[name] = min(directions, _EXPERT_DIRECTIONS) if layer.experts else directions
        shape = layer.width, min(layer.width, most[name] + _SPARE_DIRECTIONS)
        drawn = torch.randn((layer.experts, *shape) if layer.experts else shape, generator=generator)
        bases[name] = drawn.to(weight_of(model, name)[0].device)
    parts = own_parts(objective, model, batch)
    with progress.bar("Finding the directions to protect", PASSES * len(parts)) as advance:
        for _ in range(PASSES):
            products = {name: torch.zeros_like(basis) for name, basis in bases.items()}
            add_products(model, objective, parts, products, bases, advance)
            # A broken model's NaNs are for the loop to report.
            spectra = {
                name: torch.linalg.svd(processes.summed(product).nan_to_num(), full_matrices=False)
                for name, product in products.items()
            }
            bases = {name: spectrum.U for name, spectrum in spectra.items()}

    damping = {}
    for name, (vectors, values, _) in spectra.items():
        k = min(most[name], layers[name].width // _MOST_OF_THE_WIDTH)
        if (level := values[..., k - 1 : k]).any():
            # An expert that no token chose has no directions.
            scales = (1 - (level / values[..., :k]).sqrt()).sqrt().nan_to_num()
            damping[name] = (vectors[..., :k] * scales[..., None, :]).contiguous()
    return {name: directions.cpu() for name, directions in damping.items()}


def add_products(
    model: nn.Module,
    objective: Objective,
    parts: list[tuple[Batch, bool]],
    totals: dict[str, Tensor],
    bases: dict[str, Tensor],
    advance: Callable[[int], object],
) -> None:
    """Add XᵀX to the total of each layer that reads X [tokens, inputs]; times its basis, if it has one."""
    layers = damped_layers(model)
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


def relaxed(damping: dict[str, Tensor], power: float) -> dict[str, Tensor]:
    """What is left of each direction is raised to `power`: 1 changes nothing, and 0 damps nothing."""

    def columns(directions: Tensor) -> Tensor:
        removed = directions.square().sum(-2, keepdim=True).clamp(1e-12, 1)  # [1, k]
        return directions * ((1 - (1 - removed) ** power) / removed).sqrt()

    return damping if power == 1 else {name: columns(directions) for name, directions in damping.items()}


def damp(model: nn.Module, damping: dict[str, Tensor]) -> None:
    for name, directions in damping.items():
        weight, transposed = weight_of(model, name)
        if weight.grad is not None:
            directions = damping[name] = directions.to(weight.device)
            with own_outputs(weight.grad, transposed, directions) as gradient:
                _subtract(gradient, gradient @ directions, directions)


def damp_adapters(model: nn.Module, damping: dict[str, Tensor]) -> bool:
    """Damp the random A of each new adapter, or every step of its B would move along those directions.

    The inputs of B are then level, so it is taken out of `damping`. Return whether there was any.
    """
    new = [name for name in damping if is_unused_factor(model, f"{name}.weight")]
    for name in new:
        with own_outputs(*weight_of(model, name), damping[name]) as weight:
            directions = damping[name].to(weight)
            _subtract(weight, weight @ directions, directions)
        damping.pop(name.replace(".lora_A.", ".lora_B."), None)
    return bool(new)


@contextmanager
def damped_step(model: nn.Module, damping: dict[str, Tensor]) -> Iterator[None]:
    """Damp whatever moves the weights meanwhile. Only their products with D are kept, and no copy."""
    before = {}
    for name, directions in damping.items():
        with own_outputs(*weight_of(model, name), directions) as weight:
            before[name] = weight.float() @ directions.to(weight.device)  # [outputs, k]
    yield
    for name, directions in damping.items():
        with own_outputs(*weight_of(model, name), directions) as weight:
            directions = directions.to(weight.device)
            moved = weight.float() @ directions - before[name]
            _subtract(weight, moved.to(weight), directions.to(weight))


def _subtract(values: Tensor, along: Tensor, directions: Tensor) -> None:
    if values.ndim == 2:
        values.addmm_(along, directions.T, alpha=-1)
    else:
        values.baddbmm_(along, directions.mT.expand(len(values), -1, -1), alpha=-1)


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
