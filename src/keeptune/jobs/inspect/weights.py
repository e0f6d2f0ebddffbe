"""Finding a model's blocks and matrices without knowing its family, and measuring an update from them.

Singular values come from the smaller Gram matrix, at a fraction of an SVD's cost. That squares the
condition number, so it is done in float64.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from keeptune.errors import InputError
from keeptune.jobs.inspect.records import MatrixUpdate

_DOWN_PROJECTIONS = {"down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2"}
_TOP_VECTORS = 10
_INTRUDER_COSINE = 0.5
_NULL = 1e-6  # of the largest singular value; below it, a direction is rounding


def blocks_of(model: Any) -> nn.ModuleList:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module)]
    if not lists:
        raise InputError(
            f"{type(model).__name__} keeps no list of layers, so it cannot be inspected. "
            "Compare the two with `keeptune check`."
        )
    return max(lists, key=lambda found: (len(found) == depth, sum(map(Tensor.numel, found.parameters()))))


def attentions_of(block: nn.Module) -> list[nn.Module]:
    return [module for module in block.modules() if "Attention" in type(module).__name__]


def down_projection_of(block: nn.Module) -> nn.Module | None:
    """The last linear layer of the MLP, where the block has one MLP that every token passes through."""
    attending = {module for attention in attentions_of(block) for module in attention.modules()}
    found = [
        module
        for name, module in block.named_modules()
        if name.rpartition(".")[2] in _DOWN_PROJECTIONS and "expert" not in name and module not in attending
    ]
    return found[0] if len(found) == 1 else None


def matrices_of(block: nn.Module) -> dict[str, Tensor]:
    """Each as [outputs, inputs], which GPT-2's Conv1D stores the other way round."""
    return {
        name: module.weight.T if isinstance(module, Conv1D) else module.weight
        for name, module in block.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
    }


def relative_norm(pairs: Iterable[tuple[Tensor, Tensor]]) -> float | None:
    """|after - before| / |before|, over all the tensors as one vector."""
    moved = size = 0.0
    for before, after in pairs:
        moved += float((after.float() - before.float()).square().sum())
        size += float(before.float().square().sum())
    return math.sqrt(moved / size) if size else None


def entropy(amounts: Tensor) -> float:
    """Of the shares of non-negative amounts, in nats. NaN if all are zero."""
    return float(torch.special.entr(amounts / amounts.sum()).sum())


def matrix_updates(layer: int, before: nn.Module, after: nn.Module) -> list[MatrixUpdate]:
    """For each matrix of a block that changed. A zero update has no rank."""
    updates = []
    for (name, old), new in zip(matrices_of(before).items(), matrices_of(after).values(), strict=True):
        old, new = _precise(old), _precise(new)
        if torch.equal(old, new):
            continue
        values = torch.linalg.eigvalsh(_gram(new - old)).clamp(min=0).sqrt()
        update = MatrixUpdate(
            layer=layer,
            name=name,
            full_rank=min(old.shape),
            update_norm=relative_norm([(old, new)]),
            effective_rank=math.exp(entropy(values)),
            stable_rank=float(values.square().sum() / values.max().square()),
            intruders=intruders(old, new),
        )
        updates.append(update)
    return updates


def intruders(before: Tensor, after: Tensor) -> int:
    """How many of the top left singular vectors of `after` resemble none of those of `before`."""
    cosines = _left_vectors(after, _TOP_VECTORS).T @ _left_vectors(before)  # [top, all]
    return int((cosines.abs() < _INTRUDER_COSINE).all(1).sum())


def half_precision(weights: list[Tensor]) -> str | None:
    """The 16-bit type that they were rounded to, if any. Their dtype cannot tell: loading widens it."""
    for dtype in torch.bfloat16, torch.float16:
        if weights and all(torch.equal(weight.to(dtype).to(weight.dtype), weight) for weight in weights):
            return str(dtype).removeprefix("torch.")
    return None


def _precise(weight: Tensor) -> Tensor:
    return (weight.cpu() if weight.is_mps else weight).double()  # MPS has no float64


def _gram(matrix: Tensor) -> Tensor:
    return matrix.T @ matrix if len(matrix) > matrix.shape[1] else matrix @ matrix.T


def _left_vectors(matrix: Tensor, top: int = 0) -> Tensor:
    """[outputs, vectors]: the `top` strongest, or all."""
    squares, vectors = torch.linalg.eigh(_gram(matrix))  # ascending
    real = squares > _NULL**2 * squares[-1]
    squares, vectors = squares[real][-top:], vectors[:, real][:, -top:]
    return matrix @ vectors / squares.sqrt() if len(matrix) > matrix.shape[1] else vectors
