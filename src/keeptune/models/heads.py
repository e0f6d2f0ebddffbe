"""A classifier's labels, and giving its head another list of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from keeptune.errors import InputError
from keeptune.inputs.labels import find_label

# A new label's logit starts this far below the mean of the old ones, so it takes almost nothing from them.
_HANDICAP = 3.0


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in sorted(config.id2label)]


def head_of(model: nn.Module, labels: int) -> nn.Linear:
    """Under LoRA, the last of these is the copy that is trained."""
    heads = [
        layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer.out_features == labels
    ]
    if not heads:
        raise InputError(
            f"The head of {type(model).__name__} is no linear layer, and cannot take other labels."
        )
    return heads[-1]


def relabel(model: Any, labels: Sequence[str]) -> None:
    """Rows of the head move to their labels' new places, so the logit of every old label is unchanged."""
    old = labels_of(model.config)
    if old == list(labels):
        return
    head = head_of(model, len(old))
    rows = {find_label(name, labels): row for row, name in enumerate(old)}
    order = [rows.get(index, len(old)) for index in range(len(labels))]
    for name, offset in ("weight", 0.0), ("bias", _HANDICAP):
        if (tensor := getattr(head, name)) is not None:
            grown = torch.cat([tensor.data, tensor.data.mean(0, keepdim=True) - offset])
            setattr(head, name, nn.Parameter(grown[order], tensor.requires_grad))
    head.out_features = model.num_labels = len(labels)
    model.config.id2label = dict(enumerate(labels))
    model.config.label2id = {name: index for index, name in enumerate(labels)}
