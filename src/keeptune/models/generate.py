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
from keeptune.models import k_adapter, tree
from keeptune.models.modes import evaluating, inner_model
from keeptune.models.objectives import CausalLM, Objective
from keeptune.models.sharding import is_sharded

_WORTH_LEAVING = 0.2  # of a batch's rows: once so many have ended, the rest go on without them


def generate(
    model: Any,
    objective: Objective,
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
    assert isinstance(objective, CausalLM)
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
        objective.placement.autocast(),
    ):
        asked = [prompts[row] for row in rows]
        ids, mask = _padded(asked, max(map(len, prompts)), objective.placement.device)
        cache = _prefilled(model, asked, mask, objective.tree_nodes) if rows and not sharded else None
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


def _prefilled(model: Any, prompts: list[list[int]], mask: Tensor, tree_nodes: int) -> DynamicCache | None:
    """The cache of all but the prompts' last tokens, read as trees: with no padding, and shared starts once.

    None where the model's state is anything but keys and values for each position, since only those can be
    dealt out to the rows.
    """
    rows = [prompt[:-1] for prompt in prompts]
    if not (tree_nodes and all(rows)) or hasattr(model, k_adapter.NAME):
        return None
    places = torch.zeros_like(mask[:, :-1])  # [rows, positions]: the node there, among those of all trees
    caches: list[Any] = []
    read = 0
    for group in tree.groups(rows, tree_nodes):
        inputs, nodes = tree.tree_inputs([rows[index] for index in group], mask.device)
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0][:, :1]):
            cache: Any = getattr(model(**inputs, use_cache=True), "cache", None)
        if type(cache) is not DynamicCache or any(type(layer) is not DynamicLayer for layer in cache.layers):
            return None
        caches.append(cache)
        for index, path in zip(group, torch.split(nodes, [len(rows[at]) for at in group]), strict=True):
            places[index, -len(path) :] = read + path
        read += inputs["input_ids"].shape[1]
    for layers in zip(*(one.layers for one in caches), strict=True):
        for part in "keys", "values":
            joined = torch.cat([getattr(layer, part)[0] for layer in layers], 1)  # [heads, nodes, width]
            setattr(layers[0], part, joined[:, places].transpose(0, 1))
    return caches[0]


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
