"""What the anchor's loss should be, by plain transformers."""

import torch

from keeptune.models.losses import TOP_TOKENS
from keeptune.train.gradients import extra_row_losses


def kl_by_position(reference, model, ids, start=0, margin=0):
    """Over the reference's likeliest tokens, and all others as one."""
    old, new = (one(torch.tensor([ids])).logits[0].double() for one in (reference, model))
    old[start, old[start].argmax()] += margin
    order = old.argsort(-1, descending=True)
    old, new = (one.softmax(-1).gather(1, order) for one in (old, new))
    old, new = (torch.cat([one[:, :TOP_TOKENS], one[:, TOP_TOKENS:].sum(1, True)], 1) for one in (old, new))
    return (old * (old / new).log()).sum(-1)


def added_loss(method, stage, model, step):
    rows = method.extra_rows(step)
    return sum(loss.item() for loss in extra_row_losses(stage.objective, model, rows)) if rows else 0
