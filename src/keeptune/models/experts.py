"""Mixtures of experts: finding the experts' stacked weights, and the router's load-balancing loss.

    loss of a row = coefficient · experts · Σₑ (picks of e per token) · (mean probability of e)

Both means run over the row's tokens and all layers. That is the Switch Transformer's loss as transformers
computes it for a batch of one row. Taken over a micro-batch, it would depend on how the batch was split.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from keeptune.inputs.batch import Batch, sent
from keeptune.models import tree
from keeptune.models.modes import inner_model
from keeptune.models.objectives import CausalLM, Objective

# Mixtral's. gpt-oss's config says 0.9, where transformers' default for it is 0.001. At that weight this loss
# would outweigh the task's, and send tokens to other experts than those that know them.
_MOST_COEFFICIENT = 0.02
_HOST = torch.device("cpu")


def expert_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """By name, those that stack a matrix for each expert. They belong to no linear layer."""
    return {
        f"{name}.{own}": weight
        for name, module in model.named_modules()
        if type(module).__name__.endswith("Experts")
        for own, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    }


@contextmanager
def router_loss(objective: Objective, model: Any, batch: Batch, shares: Tensor | float) -> Iterator[None]:
    """A backward pass over this micro-batch also differentiates Σ share · loss, with a share for each row.

    The task's loss keeps its value. Nothing happens for a model whose config has no `router_aux_loss_coef`.
    """
    config = model.config.get_text_config() if isinstance(objective, CausalLM) else None
    if not (coefficient := getattr(config, "router_aux_loss_coef", None)):
        yield
        return

    def ask(_: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        return arguments, options | {"output_router_logits": True}

    def add(_: nn.Module, __: Any, output: Any) -> Any:
        # The head must not get the router's logits: it would compute a loss of its own, from a 2-D mask.
        fields = dict(output)
        if (logits := fields.pop("router_logits", None)) and logits[-1].requires_grad:
            assert config and isinstance(objective, CausalLM)
            loss = min(coefficient, _MOST_COEFFICIENT) * _imbalance(
                logits, config.num_experts_per_tok, _places(objective, batch), shares
            )
            fields["last_hidden_state"] = _Beside.apply(output.last_hidden_state, loss)
        return type(output)(**fields)

    decoder = inner_model(model).get_decoder()
    decoder = getattr(decoder, "model", decoder)  # Llama 4's comes with its head
    with decoder.register_forward_pre_hook(ask, with_kwargs=True), decoder.register_forward_hook(add):
        yield


def _places(objective: CausalLM, batch: Batch) -> Sequence[Tensor]:
    """For each row, where its tokens lie among all those that the model reads."""
    rows = batch.rows()
    if objective._as_trees(rows):
        return tree.tree_inputs(rows, replace(objective.placement, device=_HOST), objective.in_blocks)[1]
    widths = [len(row) if objective.packs else batch.weights.shape[1] for row in rows]
    return [own[: len(row)] for own, row in zip(torch.arange(sum(widths)).split(widths), rows, strict=True)]


def _imbalance(
    logits: Sequence[Tensor], picked: int, places: Sequence[Tensor], shares: Tensor | float
) -> Tensor:
    """From each layer's `logits` [tokens, experts]."""
    probabilities = torch.stack([layer.flatten(0, -2).float().softmax(-1) for layer in logits])
    picks = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(picked).indices, 1)
    means = torch.zeros(len(places), picks.shape[1])  # [rows, tokens]
    for row, own in enumerate(places):
        means[row, own] = 1 / len(own)
    means, shares = (sent(one, picks.device) for one in (means, torch.as_tensor(shares)))
    with torch.autocast(picks.device.type, enabled=False):
        load, mass = means @ picks.mean(0), means @ probabilities.mean(0)  # [rows, experts]
    return (load.shape[1] * (load * mass).sum(1) * shares).sum()


class _Beside(torch.autograd.Function):
    """Gives `hidden` as it is. Whatever is differentiated through that has `loss` added."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        return hidden.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)
