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

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from keeptune import processes, progress
from keeptune.inputs.batch import Batch
from keeptune.methods.anchor.layers import add_products, linear_layers, own_outputs, own_parts, weight_of
from keeptune.methods.updates import is_unused_factor
from keeptune.models.objectives import Objective

PASSES = 2
_SPARE_DIRECTIONS = 16  # the last few directions of an iterated subspace are poor
_EXPERT_DIRECTIONS = 16  # an expert reads few of the tokens, too few to show more
_MOST_OF_THE_WIDTH = 8  # at most one direction in this many is damped


def fit_damping(
    model: nn.Module, objective: Objective, batch: Batch, directions: int, seed: int
) -> dict[str, Tensor]:
    """For each layer that the batch reaches, D [inputs, k] such that the gradient loses G D Dᵀ.

    Subspace iteration, with a pass over the batch for each product: neither the activations nor
    an [inputs, inputs] matrix is ever held.
    """
    layers, generator = linear_layers(model), torch.Generator().manual_seed(seed)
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
