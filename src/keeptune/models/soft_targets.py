"""A teacher's distributions, kept as their likeliest tokens and the mass of the rest.

A table of them is one tensor [positions, 2, tokens + 1]: the tokens' ids, then their probabilities, and in
the last column the rest. The loss is the KL between the two models over those outcomes. Like the whole
vocabulary's, it is zero with no gradient where the models agree.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from keeptune.inputs.batch import Batch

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
    targets = batch.targets[batch.weights != 0]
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


def soft_losses_and_slopes(table: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    """With their gradient by the logits, which takes the memory of the log-probabilities `own`."""
    tokens, teacher = table[:, 0, :-1].long(), table[:, 1]
    top = own.gather(1, tokens).clamp_(min=RULED_OUT)
    rest = own.exp_().scatter_(1, tokens, 0).sum(-1, keepdim=True).clamp_(min=1e-30)
    slopes = own.mul_(1 - teacher[:, -1:] / rest).scatter_(1, tokens, top.exp() - teacher[:, :-1])
    return _divergence(table, top, rest.log()), slopes


def _divergence(table: Tensor, top: Tensor, rest: Tensor) -> Tensor:
    teacher = table[:, 1]
    return (teacher.xlogy(teacher) - teacher * torch.cat([top, rest], 1)).sum(-1)
