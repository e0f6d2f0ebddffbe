"""Continuing token sequences, by sampling or greedily."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, DynamicLayer, GenerationConfig

from keeptune import processes
from keeptune.models.k_adapter import NAME
from keeptune.models.modes import evaluating, has_activated_lora, inner_model
from keeptune.models.placement import Placement
from keeptune.models.sharding import is_sharded
from keeptune.models.tree import shared_length

_SHORTEST_SHARED_START = 8  # tokens; a pass of its own costs more than fewer spare
_WORTH_LEAVING = 0.2  # of a batch's rows: once so many have ended, the rest go on without them


def generate(
    model: Any,
    placement: Placement,
    prompts: list[list[int]],
    new_tokens: int,
    seed: int | None = None,
    stop: Collection[int] = (),
    advance: Callable[[int], None] = lambda _: None,
    done: Callable[[int, list[int]], bool] = lambda *_: False,
) -> list[list[int]]:
    """The new tokens of each prompt, up to and including a `stop` token, or until it is `done`, which is
    asked with the prompt's index and its new tokens. With no seed, greedy.

    Samples come from the model's own distribution: the cut-offs and penalties that its generation
    config asks for would hide the very tails that a fine-tune forgets first.
    """
    own, sharded = list(range(processes.index(), len(prompts), processes.count())), is_sharded(model)
    rows = own or ([0] if sharded else [])  # a sharded model runs only when all run it
    written: dict[int, list[int]] = {row: [] for row in rows}
    ended: set[int] = set()
    draws = None if seed is None else torch.Generator().manual_seed(seed)

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        advance(1)
        if draws is None:
            return scores
        noise = torch.rand(len(prompts), 2, math.isqrt(scores.shape[1] - 1) + 1, generator=draws)[rows]
        return torch.zeros_like(scores).scatter_(1, draw_tokens(scores, noise.to(scores.device)), 1)

    def pause(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        for row, token in zip(rows, ids[:, -1].tolist(), strict=True):
            if row not in ended:
                written[row].append(token)
                if token in stop or len(written[row]) >= new_tokens or done(row, written[row]):
                    ended.add(row)
        share = len(ended.intersection(rows)) / len(rows)
        return torch.full([len(rows)], share >= (1 if cache is None else _WORTH_LEAVING), device=ids.device)

    with (
        _without_own_config(inner_model(model)),
        _in_one_product(model.get_output_embeddings()),
        evaluating(model),
        placement.autocast(),
    ):
        ids, mask = _padded([prompts[row] for row in rows], max(map(len, prompts)), placement.device)
        cache = _shared_start(model, prompts, mask) if rows and not sharded else None
        while rows:
            ids = model.generate(
                input_ids=ids,
                attention_mask=mask,
                generation_config=GenerationConfig(max_new_tokens=new_tokens, pad_token_id=0, use_cache=True),
                logits_processor=[choose],
                stopping_criteria=[pause],
                synced_gpus=sharded,
                **({} if cache is None else {"cache": cache}),
            )
            going = [place for place, row in enumerate(rows) if row not in ended]
            rows, ids = [rows[place] for place in going], ids[going]
            mask = functional.pad(mask[going], (0, ids.shape[1] - mask.shape[1]), value=1)
            if cache is not None and going:
                cache.batch_select_indices(torch.tensor(going, device=ids.device))
    return [new for _, new in sorted(processes.pooled((row, written[row]) for row in own))]


def _padded(prompts: list[list[int]], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor(
        [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device
    )
    return ids, mask


def _shared_start(model: Any, prompts: list[list[int]], mask: Tensor) -> DynamicCache | None:
    """A cache of the start that all prompts share, read once. None where the model's state is anything but
    keys and values for every position, since only those can be moved and thinned out."""
    adapters = getattr(model, "peft_config", {}).values()
    if any(one.is_prompt_learning for one in adapters) or has_activated_lora(model) or hasattr(model, NAME):
        return None
    length = shared_length([prompt[:-1] for prompt in prompts])
    length = length if length >= _SHORTEST_SHARED_START else 0
    start = torch.tensor([prompts[0][: length or 1]], device=mask.device)
    cache = getattr(model(input_ids=start, use_cache=True), "cache", None)
    if type(cache) is not DynamicCache or any(type(layer) is not DynamicLayer for layer in cache.layers):
        return None
    if not length:
        return DynamicCache(config=model.config)
    # Each row's padding pushes its start to the right, and what that pushes out of the cache is read again.
    places = (mask[:, :length].cumsum(1) - 1).clamp(min=0)  # [rows, length]
    for layer in cache.layers:
        assert layer.keys is not None and layer.values is not None
        layer.keys, layer.values = (one[0][:, places].transpose(0, 1) for one in (layer.keys, layer.values))
    return cache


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
