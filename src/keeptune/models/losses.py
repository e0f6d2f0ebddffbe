"""Losses over a large vocabulary: the output head fused with its loss, and a teacher's soft targets.

The logits, their log-softmax and the gradients of both are the largest tensors of a step. The loss is a
weighted sum whose weights are known beforehand, so a chunk of positions can be differentiated at once, and
nothing of that size is kept or computed twice.

A table of soft targets is one tensor [positions, 2, tokens + 1]: the ids of the teacher's likeliest tokens,
then their probabilities, and in the last column the mass of the rest. The loss is the KL over those outcomes.
Like the KL over the whole vocabulary, it is zero with no gradient where the two models agree.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from keeptune.inputs.batch import Batch

_LOGITS_AT_ONCE = {"cpu": 1 << 23}
_LOGITS_AT_ONCE_ELSEWHERE = 1 << 27
_FEWEST_POSITIONS = 128  # with fewer, reading the head's weights takes longer than multiplying by them
TOP_TOKENS = 128
RULED_OUT = -1e4  # stands for a log-probability of minus infinity


def top_tokens(logits: Tensor) -> Tensor:
    """The table for `logits` [positions, vocabulary]."""
    probabilities = logits.float().softmax(-1)
    top, tokens = probabilities.topk(min(TOP_TOKENS, logits.shape[1]))
    rest = probabilities.scatter_(1, tokens, 0).sum(-1, keepdim=True)
    return torch.stack([functional.pad(tokens, (0, 1)).float(), torch.cat([top, rest], 1)], 1)


def with_soft_targets(batch: Batch, table: Tensor) -> Batch:
    """`table` has a row for each target with a weight."""
    targets = batch.targets.masked_scatter(batch.weights != 0, ~torch.arange(len(table)))
    return replace(batch, targets=targets, soft_targets=table)


def wanted(batch: Batch) -> Tensor:
    """For each target with a weight: its token or, if any target is soft, its row of a table."""
    targets = batch.at_targets(batch.targets)
    if batch.soft_targets is None:
        return targets
    table = batch.soft_targets[(~targets).clamp(min=0)]
    # An ordinary target is certain. The other columns still need tokens, all different.
    others = torch.arange(table.shape[2], device=table.device)
    tokens = others.where(others != targets[:, None], 0).where(others != 0, targets[:, None])
    certain = torch.stack([tokens, (others == 0).expand_as(tokens)], 1)
    return table.where(targets[:, None, None] < 0, certain)


def soft_losses(table: Tensor, logits: Tensor) -> Tensor:
    """[positions]."""
    own, tokens = logits.log_softmax(-1).clamp(min=RULED_OUT), table[:, 0, :-1].long()
    rest = own.scatter(1, tokens, RULED_OUT).logsumexp(-1, keepdim=True)
    return _divergence(table, own.gather(1, tokens), rest)


def soft_losses_and_gradients(table: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    """With their gradient by the logits, which takes the memory of the log-probabilities `own`."""
    tokens, teacher = table[:, 0, :-1].long(), table[:, 1]
    top = own.gather(1, tokens).clamp_(min=RULED_OUT)
    rest = own.exp_().scatter_(1, tokens, 0).sum(-1, keepdim=True).clamp_(min=1e-30)
    gradients = own.mul_(1 - teacher[:, -1:] / rest).scatter_(1, tokens, top.exp() - teacher[:, :-1])
    return _divergence(table, top, rest.log()), gradients


def _divergence(table: Tensor, top: Tensor, rest: Tensor) -> Tensor:
    teacher = table[:, 1]
    return (teacher.xlogy(teacher) - teacher * torch.cat([top, rest], 1)).sum(-1)


@contextmanager
def forward_replaced(layer: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """It runs within the model's own forward pass, which is where a sharded head's weights are whole."""
    vars(layer)["forward"] = forward
    try:
        yield
    finally:
        del vars(layer)["forward"]


@contextmanager
def head_matrix(embedding: nn.Module, head: nn.Linear) -> Iterator[Callable[[], Tensor]]:
    """If the two are tied, the few rows that were looked up are added into the head's gradient.

    Left to itself, autograd makes two more tables of that size: the embedding's gradient, and the sum.
    """
    table = head.weight
    plain = type(embedding) is nn.Embedding and "forward" not in vars(embedding) and not embedding.max_norm
    if not (plain and embedding.weight is table and type(table) is nn.Parameter and table.is_cpu):
        yield lambda: head.weight  # read late, once a sharded one is whole
        return
    assert isinstance(embedding, nn.Embedding)
    rows, matrix = _TwoUses.apply(table)
    with forward_replaced(
        embedding, lambda ids: functional.embedding(ids, rows, embedding.padding_idx, sparse=True)
    ):
        yield lambda: matrix


class _TwoUses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor) -> tuple[Tensor, Tensor]:
        context.set_materialize_grads(False)
        return table.detach(), table.detach()

    @staticmethod
    def backward(context: Any, by_rows: Tensor | None, by_matrix: Tensor) -> Tensor:
        return by_matrix if by_rows is None else by_matrix.add_(by_rows)


def can_fuse(head: nn.Module | None) -> bool:
    """An adapter, a hook or another library's patch on the head would be passed over."""
    return type(head) is nn.Linear and not head._forward_hooks and "forward" not in vars(head)


def positions_at_once(device: torch.device, vocabulary: int) -> int:
    return max(_FEWEST_POSITIONS, _LOGITS_AT_ONCE.get(device.type, _LOGITS_AT_ONCE_ELSEWHERE) // vocabulary)


def fused_loss(
    hidden: Tensor, matrix: Tensor, bias: Tensor | None, wanted: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Σ weights · loss for `hidden` [positions, width], and the terms of that sum, which have no gradient.

    `wanted` is tokens [positions], or a table of soft targets.
    """
    return _FusedLoss.apply(hidden, matrix, bias, wanted, weights, torch.is_grad_enabled())


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        wanted: Tensor,
        weights: Tensor,
        learning: bool,
    ) -> tuple[Tensor, Tensor]:
        by_hidden, by_matrix, by_bias = context.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32)
            if learning and tensor is not None and tensor.requires_grad
            else None
            for tensor in (hidden, matrix, bias)
        ]
        chunks = math.ceil(len(hidden) / positions_at_once(hidden.device, len(matrix)))
        terms = hidden.new_zeros(len(hidden), dtype=torch.float32)
        if torch.is_autocast_enabled(matrix.device.type):
            matrix = matrix.to(torch.get_autocast_dtype(matrix.device.type))  # once, not for each product
        for index in range(chunks):
            rows = slice(index * len(hidden) // chunks, (index + 1) * len(hidden) // chunks)
            losses, gradients = _losses(functional.linear(hidden[rows], matrix, bias).float(), wanted[rows])
            terms[rows] = losses * weights[rows]
            # The weights go on the narrow side of each product.
            if by_hidden is not None:
                by_hidden[rows] = (gradients.to(matrix.dtype) @ matrix) * weights[rows, None]
            if by_matrix is not None:
                _add_product(by_matrix, gradients.T, hidden[rows] * weights[rows, None])
            if by_bias is not None:
                by_bias += weights[rows] @ gradients
        context.mark_non_differentiable(terms)
        return terms.sum(), terms

    @staticmethod
    def backward(context: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(context).pop("gradients")  # once only: they are scaled in place
        return *(None if one is None else one.mul_(scale) for one in gradients), None, None, None


def _losses(logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Each position's loss, and its gradient by the logits, which takes their memory."""
    own = torch.log_softmax(logits, -1, out=logits)
    if wanted.ndim > 1:
        return soft_losses_and_gradients(wanted, own)
    places = torch.arange(len(own), device=own.device), wanted
    losses = -own[places]
    own.exp_()[places] -= 1
    return losses, own


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if not torch.is_autocast_enabled(total.device.type):
        total.addmm_(left, right)  # with no second tensor of the head's size
    else:
        total += left @ right
