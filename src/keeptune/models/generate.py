"""Continuing token sequences, by sampling or greedily."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, DynamicLayer, GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from keeptune import processes
from keeptune.models import cpu_matmul, k_adapter, tree
from keeptune.models.losses import top_tokens
from keeptune.models.modes import evaluating, inner_model
from keeptune.models.objectives import CausalLM, Objective
from keeptune.models.sharding import is_sharded

_WORTH_LEAVING = 0.2  # of a batch's rows: once so many have ended, the rest continue without them
_OF_FREE_MEMORY = 0.5
_MOST_TOKENS_ON_CPU = 1 << 15  # a wider batch is no faster there
_LOGIT_BYTES = 20  # for each row and word of the vocabulary, with the copies that choosing a token makes
# Transformers 5.17 has the second name.
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


@dataclass
class Recording:
    """The model's soft targets for each prompt's last few tokens and for its new ones, as they arise.

    It has only this process's prompts, and none where they cannot be read as trees.
    """

    prompt_tokens: int
    tables: dict[int, list[Tensor]] = field(default_factory=lambda: defaultdict(list))


def generate(
    model: Any,
    objective: Objective,
    prompts: list[list[int]],
    new_tokens: int | Sequence[int],
    seed: int | None = None,
    stop: Collection[int] = (),
    advance: Callable[[int], None] = lambda _: None,
    done: Callable[[int, list[int]], bool] = lambda *_: False,
    recording: Recording | None = None,
) -> list[list[int]]:
    """The new tokens of each prompt, up to and including a `stop` token, or until it is `done`, which is
    asked with the prompt's index and its new tokens. With no seed, greedy. `advance` counts ended prompts.

    Samples come from the model's own distribution: the cut-offs and penalties that its generation
    config asks for would hide the very tails that a fine-tune forgets first.
    """
    assert isinstance(objective, CausalLM)
    limits = [new_tokens] * len(prompts) if isinstance(new_tokens, int) else new_tokens
    order = sorted(range(len(prompts)), key=limits.__getitem__)
    width = processes.count() * _rows_at_once(model, objective, max(map(len, prompts)) + max(limits))
    written: dict[int, list[int]] = {}

    def ends(row: int, new: list[int]) -> bool:
        if ended := new[-1] in stop or len(new) >= limits[row] or done(row, new):
            advance(processes.count())
        return ended

    with (
        _without_own_config(inner_model(model)),
        _in_one_product(model.get_output_embeddings()),
        evaluating(model),
        objective.placement.autocast(),
    ):
        for first in range(0, len(order), width):
            rows = order[first : first + width]
            written |= _decode(model, objective, prompts, rows, limits[rows[-1]], seed, ends, recording)
    return [new for _, new in sorted(processes.pooled(written.items()))]


def _rows_at_once(model: Any, objective: CausalLM, length: int) -> int:
    """As many as there is memory for, since a pass takes about as long for one row as for hundreds."""
    config, placement = model.config.get_text_config(), objective.placement
    heads = getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 4096) // heads
    keys = (getattr(config, "num_key_value_heads", None) or heads) * head_width
    cache = 2 * keys * getattr(config, "num_hidden_layers", 32) * model.dtype.itemsize * length
    rows = int(_OF_FREE_MEMORY * placement.free_bytes() / (cache + _LOGIT_BYTES * config.vocab_size))
    return max(1, min(rows, _MOST_TOKENS_ON_CPU // length) if placement.device.type == "cpu" else rows)


def _decode(
    model: Any,
    objective: CausalLM,
    prompts: list[list[int]],
    batch: list[int],
    most_tokens: int,
    seed: int | None,
    ends: Callable[[int, list[int]], bool],
    recording: Recording | None,
) -> dict[int, list[int]]:
    """This process's share of the prompts in `batch`."""
    own, sharded = batch[processes.index() :: processes.count()], is_sharded(model)
    rows = own or (batch[:1] if sharded else [])  # a sharded model runs only when all run it
    if not rows:
        return {}
    written: dict[int, list[int]] = {row: [] for row in rows}
    ended: set[int] = set()
    draws = None if seed is None else torch.Generator().manual_seed(seed)

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        if recording and cache is not None:
            for row, table in zip(rows, top_tokens(scores).cpu(), strict=True):
                recording.tables[row] += [] if row in ended else [table[None]]
        if draws is None:
            return scores
        # Noise is drawn for all prompts, so that a sample does not depend on which share its batch.
        noise = torch.rand(len(prompts), 2, math.isqrt(scores.shape[1] - 1) + 1, generator=draws)[rows]
        return torch.zeros_like(scores).scatter_(1, draw_tokens(scores, noise.to(scores.device)), 1)

    def pause(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        for row, token in zip(rows, ids[:, -1].tolist(), strict=True):
            if row not in ended:
                written[row].append(token)
                if ends(row, written[row]):
                    ended.add(row)
        share = len(ended.intersection(rows)) / len(rows)
        return torch.full([len(rows)], share >= (1 if cache is None else _WORTH_LEAVING), device=ids.device)

    asked = {row: prompts[row] for row in rows}
    ids, mask = _padded(
        [*asked.values()], max(len(prompts[row]) for row in batch), objective.placement.device
    )
    cache = None if sharded else _prefilled(model, objective, asked, mask, recording)
    shifted = [module for module in model.modules() if hasattr(module, "rope_deltas")]
    while rows:
        for module in shifted:
            module.rope_deltas = None  # Qwen's vision models keep an offset for each row of their last batch
        config = GenerationConfig(max_new_tokens=most_tokens, pad_token_id=0, use_cache=True)
        with cpu_matmul.decoding():
            ids = model.generate(
                input_ids=ids,
                attention_mask=mask,
                generation_config=config,
                logits_processor=[choose],
                stopping_criteria=[pause],
                synced_gpus=sharded,
                **({} if cache is None else {_CACHE: cache}),
            )
        running = [place for place, row in enumerate(rows) if row not in ended]
        rows, ids = [rows[place] for place in running], ids[running]
        mask = functional.pad(mask[running], (0, ids.shape[1] - mask.shape[1]), value=1)
        if cache is not None and running:
            cache.batch_select_indices(torch.tensor(running, device=ids.device))
    return {row: written[row] for row in own}


def _padded(prompts: list[list[int]], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor(
        [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device
    )
    return ids, mask


def _prefilled(
    model: Any, objective: CausalLM, prompts: dict[int, list[int]], mask: Tensor, recording: Recording | None
) -> DynamicCache | None:
    """The cache of all but the prompts' last tokens, read as trees: with no padding, and each prefix once.

    None where the model's state is anything but keys and values for each position, since only those can be
    copied to each row.
    """
    rows, names = [prompt[:-1] for prompt in prompts.values()], list(prompts)
    if not (objective.reach and all(rows)) or hasattr(model, k_adapter.NAME):
        return None
    places = torch.zeros_like(mask[:, :-1])  # [rows, positions]: the node there, among those of all trees
    caches: list[Any] = []
    read = 0
    for group in objective.trees(rows):
        inputs, paths = tree.tree_inputs([rows[at] for at in group], objective.placement, objective.in_blocks)
        last = [path[-recording.prompt_tokens :] for path in paths] if recording else [paths[0][:1]]
        output = _read(model, inputs, torch.cat(last))
        cache: Any = getattr(output, _CACHE, None)
        if type(cache) is not DynamicCache or not all(map(_holds_keys, cache.layers)):
            return None
        caches.append(cache)
        if recording:
            tables = torch.split(top_tokens(output.logits[0]).cpu(), [*map(len, last)])
            recording.tables |= {names[at]: [table] for at, table in zip(group, tables, strict=True)}
        for at, path in zip(group, paths, strict=True):
            places[at, -len(path) :] = (read + path).to(places.device)
        read += inputs["input_ids"].shape[1]
    for layers in zip(*(one.layers for one in caches), strict=True):
        for part in "keys", "values":
            joined = torch.cat([getattr(layer, part)[0] for layer in layers], 1)  # [heads, nodes, width]
            setattr(layers[0], part, joined[:, places].transpose(0, 1))
    return caches[0]


def _holds_keys(layer: Any) -> bool:
    """A layer that attends to pictures has none for text."""
    return type(layer) is DynamicLayer and layer.keys is not None


def _read(model: Any, inputs: dict[str, Tensor], predicting: Tensor) -> Any:
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0][:, predicting]):
        return model(**inputs, use_cache=True)


def draw_tokens(logits: Tensor, noise: Tensor) -> Tensor:
    """[rows, 1], from uniform `noise` [rows, 2, side], where side² covers the vocabulary.

    The Gumbel trick picks one of `side` groups of tokens, then one of its members. That takes far fewer
    random numbers than one a token, and unlike a cumulative sum it is seldom changed by rounding.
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
    # A config that was saved during training may ask for the router's loss, which fails beside a cache.
    text = model.config.get_text_config()
    if routes := getattr(text, "output_router_logits", False):
        text.output_router_logits = False
    try:
        yield
    finally:
        model.generation_config = own
        if routes:
            text.output_router_logits = routes
