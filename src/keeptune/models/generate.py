"""Continuing token sequences, by sampling or greedily."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle
from transformers import GenerationConfig

from keeptune import processes
from keeptune.models.modes import evaluating, inner_model
from keeptune.models.placement import Placement
from keeptune.models.sharding import is_sharded


def generate(
    model: Any,
    placement: Placement,
    prompts: list[list[int]],
    new_tokens: int,
    seed: int | None = None,
    stop: Collection[int] = (),
    advance: Callable[[int], None] = lambda _: None,
) -> list[list[int]]:
    """The new tokens of each prompt, up to and including a `stop` token. With no seed, greedy.

    Samples come from the model's own distribution: the cut-offs and penalties that its generation
    config asks for would hide the very tails that a fine-tune forgets first.
    """
    width, rows = max(map(len, prompts)), list(range(processes.index(), len(prompts), processes.count()))
    run = rows or ([0] if is_sharded(model) else [])  # a sharded model runs only when all run it
    draws = None if seed is None else torch.Generator().manual_seed(seed)

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        advance(1)
        if draws is None:
            return scores
        noise = torch.rand(len(prompts), 2, math.isqrt(scores.shape[1] - 1) + 1, generator=draws)[run]
        return torch.zeros_like(scores).scatter_(1, draw_tokens(scores, noise.to(scores.device)), 1)

    written: list[list[int]] = []
    if run:
        ids = torch.tensor([[0] * (width - len(prompts[row])) + prompts[row] for row in run])
        mask = torch.tensor([[0] * (width - len(prompts[row])) + [1] * len(prompts[row]) for row in run])
        config = GenerationConfig(
            max_new_tokens=new_tokens, eos_token_id=sorted(stop) or None, pad_token_id=0, use_cache=True
        )
        with (
            _without_own_config(inner_model(model)),
            _in_one_product(model.get_output_embeddings()),
            evaluating(model),
            placement.autocast(),
        ):
            written = model.generate(
                input_ids=ids.to(placement.device),
                attention_mask=mask.to(placement.device),
                generation_config=config,
                logits_processor=[choose],
                synced_gpus=is_sharded(model),
            )[:, width:].tolist()
    return [_until(new, stop) for _, new in sorted(processes.pooled(zip(rows, written, strict=False)))]


def draw_tokens(logits: Tensor, noise: Tensor) -> Tensor:
    """[rows, 1], from uniform `noise` [rows, 2, side], where side² covers the vocabulary.

    The Gumbel trick picks one of `side` groups of tokens, then one of its members. That takes far fewer
    random numbers than one a token, and unlike a cumulative sum it is seldom tipped by rounding.
    """
    side, gumbel = noise.shape[2], -(-noise.clamp(min=1e-10).log()).log()
    groups = functional.pad(logits, (0, side**2 - logits.shape[1]), value=-math.inf).view(-1, side, side)
    group = (groups.logsumexp(2) + gumbel[:, 0]).argmax(1)
    member = (groups[torch.arange(len(groups)), group] + gumbel[:, 1]).argmax(1)
    return (group * side + member)[:, None]


def _in_one_product(head: nn.Module) -> RemovableHandle:
    """The prompts' last positions are a slice. Torch multiplies that by a frozen head row by row, and oneDNN
    then copies the head for every row: gigabytes, even for a small model."""
    return head.register_forward_pre_hook(lambda _, given: given[0].contiguous())


@contextmanager
def _without_own_config(model: Any) -> Iterator[None]:
    """Transformers fills whatever a config leaves unset from the model's own."""
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own


def _until(ids: list[int], stop: Collection[int]) -> list[int]:
    return next((ids[: index + 1] for index, token in enumerate(ids) if token in stop), ids)
