"""Steering gradients away from the input directions that ordinary text uses most.

A linear layer's inputs on ordinary text lie mostly along a few directions, so an update along those
changes every prediction at once: it is the quickest way to fit new data, and to forget. With U and
λ the top k eigenvectors and eigenvalues of the inputs' second moment, each gradient G becomes

    G - G U diag(1 - sqrt(λ_k / λ)) Uᵀ

which scales those directions down to the level of the k-th. Adam then restores the step's size, so
learning continues in the directions that only the new data uses. Adam scales each entry separately, though,
which turns part of the step back into those directions. `damped_step` removes that part too.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from keeptune import processes, progress
from keeptune.inputs.batch import Batch
from keeptune.models.modes import evaluating
from keeptune.models.objectives import CausalLM, Objective
from keeptune.models.sharding import is_sharded, own_rows, sliced_like, whole

PASSES = 2
_MICRO_BATCH_TOKENS = 512
_SPARE_DIRECTIONS = 16  # the last few directions of an iterated subspace are poor
_MOST_OF_THE_WIDTH = 8  # at most one direction in this many is damped


def damped_layers(model: Any, head: bool = False) -> dict[str, Any]:
    """Those that are trained, LoRA's included."""
    spared = None if head else model.get_output_embeddings()
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
        and layer.weight.requires_grad
        and layer is not spared
        and _by_input(layer, layer.weight).shape[1] >= 2 * _MOST_OF_THE_WIDTH
    }


def fit_damping(
    model: nn.Module, objective: Objective, batch: Batch, directions: int, seed: int, head: bool = False
) -> dict[str, Tensor]:
    """For each layer that the batch reaches, D [inputs, k] such that the gradient loses G D Dᵀ.

    Subspace iteration, with a pass over the batch for each product: neither the activations nor
    an [inputs, inputs] matrix is ever held.
    """
    layers, generator = damped_layers(model, head), torch.Generator().manual_seed(seed)
    bases = {}
    for name, layer in layers.items():
        width = _by_input(layer, layer.weight).shape[1]
        columns = min(width, directions + _SPARE_DIRECTIONS)
        bases[name] = torch.randn(width, columns, generator=generator).to(layer.weight.device)
    parts = _own_parts(objective, model, batch)
    with progress.bar("Finding the directions to protect", PASSES * len(parts)) as advance:
        for _ in range(PASSES):
            products = {name: torch.zeros_like(basis) for name, basis in bases.items()}
            for part, counts in parts:
                mask = part.inputs["attention_mask"]
                with ExitStack() as hooks, evaluating(model):
                    for name, layer in layers.items() if counts else ():
                        add = partial(_add_product, products[name], bases[name], mask)
                        hooks.enter_context(layer.register_forward_pre_hook(add))
                    # No logits are wanted, so the head is given as little as can be.
                    first_only = torch.zeros_like(part.weights)
                    first_only[0, 0] = 1
                    objective.logits(model, part.with_weights(first_only))
                advance(1)
            # A broken model's NaNs are for the loop to report.
            spectra = {
                name: torch.linalg.svd(processes.summed(product).nan_to_num(), full_matrices=False)
                for name, product in products.items()
            }
            bases = {name: spectrum.U for name, spectrum in spectra.items()}

    damping = {}
    for name, (vectors, values, _) in spectra.items():
        k = min(directions, len(vectors) // _MOST_OF_THE_WIDTH)
        if values[k - 1] > 0:
            damping[name] = (vectors[:, :k] * (1 - (values[k - 1] / values[:k]).sqrt()).sqrt()).contiguous()
    return {name: directions.cpu() for name, directions in damping.items()}


def _own_parts(objective: Objective, model: nn.Module, batch: Batch) -> list[tuple[Batch, bool]]:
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


def damp(model: nn.Module, damping: dict[str, Tensor]) -> None:
    for name, directions in damping.items():
        layer: Any = model.get_submodule(name)
        if layer.weight.grad is not None:
            with _own_outputs(layer, layer.weight.grad) as gradient:
                directions = damping[name] = directions.to(gradient.device)
                gradient.addmm_(gradient @ directions, directions.T, alpha=-1)


@contextmanager
def damped_step(model: nn.Module, damping: dict[str, Tensor]) -> Iterator[None]:
    """Damp whatever moves the weights meanwhile. Only their products with D are kept, and no copy."""
    layers: dict[str, Any] = {name: model.get_submodule(name) for name in damping}
    before = {}
    for name, layer in layers.items():
        with _own_outputs(layer, layer.weight) as weight:
            before[name] = weight.float() @ damping[name].to(weight.device)  # [outputs, k]
    yield
    for name, layer in layers.items():
        with _own_outputs(layer, layer.weight) as weight:
            directions = damping[name].to(weight.device)
            moved = weight.float() @ directions - before[name]
            weight.addmm_(moved.to(weight), directions.T.to(weight), alpha=-1)


@contextmanager
def _own_outputs(layer: nn.Module, stored: Tensor) -> Iterator[Tensor]:
    """[outputs, inputs], to change in place."""
    with torch.no_grad():
        # A sharded tensor is cut along its first dimension, and each output needs all of its inputs.
        values = whole(stored) if isinstance(layer, Conv1D) else own_rows(stored)
        yield _by_input(layer, values)
        if isinstance(layer, Conv1D):
            stored.copy_(sliced_like(values, stored))


def _by_input(layer: nn.Module, weight: Tensor) -> Tensor:
    return weight.T if isinstance(layer, Conv1D) else weight


def _add_product(
    product: Tensor, basis: Tensor, mask: Tensor, _: nn.Module, arguments: tuple[Tensor, ...]
) -> None:
    inputs = arguments[0].float()
    padded = inputs.shape[:-1] == mask.shape
    inputs = inputs[mask.bool()] if padded else inputs.flatten(0, -2)  # [tokens, inputs]
    with torch.autocast(inputs.device.type, enabled=False):
        product.addmm_(inputs.T, inputs @ basis)
