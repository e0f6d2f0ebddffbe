"""Reading once the prefix that rows share, such as a system prompt or the question before its choices.

The rows become trees with a node for each different prefix. The model reads the nodes as one sequence,
under a mask that lets each see only its own prefix, which gives every row's outputs and gradients exactly.
A tree's first row needs no mask, so memory grows only linearly with the length of a shared prefix.

Under an ordinary mask every token pays for all the others, so where it can, attention runs a block at a time.
A model hands a `BlockMask` to torch's attention like any mask, and torch dispatches the call back here.
Nothing in the model or in transformers is replaced.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from keeptune.inputs.batch import sent
from keeptune.models.cpu_matmul import attention
from keeptune.models.placement import Placement

Rows = Sequence[list[int]]

# A row that joins a tree attends over all of it. That pays only if it shares this much.
_LEAST_SHARED = 0.1
# Below these many tokens, another call of attention costs more than it saves.
_SMALL_BLOCK_ON_CPU, _SMALL_BLOCK, _SHORT_ROW = 48, 1024, 256
_WINDOWS = "sliding_window", "attention_chunk_size", "window_size", "max_position_embeddings"


@dataclass(frozen=True)
class Block:
    """Neighbouring tokens that see no others. The first `causal` see all before them, and need no mask."""

    causal: int
    mask: Tensor  # [the other tokens, all tokens], added to the scores

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> list[Tensor]:
        """Each [1, heads, tokens, width]."""
        if not self.causal:
            return [attention(query, key, value, self.mask, **options)]
        if not len(self.mask):
            return [attention(query, key, value, is_causal=True, **options)]
        first = query[:, :, : self.causal], key[:, :, : self.causal], value[:, :, : self.causal]
        return [
            attention(*first, is_causal=True, **options),
            attention(query[:, :, self.causal :], key, value, self.mask, **options),
        ]


class BlockMask(Tensor):
    """Shaped [1, 1, tokens, tokens], with no values. A model that computes with it gets a ValueError."""

    blocks: list[Block]

    @classmethod
    def of(cls, blocks: list[Block]) -> "BlockMask":
        tokens = sum(block.mask.shape[1] for block in blocks)
        mask = blocks[0].mask.new_zeros(()).expand(1, 1, tokens, tokens).as_subclass(cls)
        mask.blocks = blocks
        return mask

    def visible(self) -> Tensor:
        """[queries, keys], true where one sees the other. For layers that do not use torch's attention."""
        parts = []
        for block in self.blocks:
            causal = block.mask.new_ones(block.causal, block.mask.shape[1]).tril()
            parts.append(torch.cat([causal != 0, block.mask == 0]))
        return torch.block_diag(*parts)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is scaled_dot_product_attention:
            return _by_block(*args, **kwargs or {})
        if func is Tensor.detach:  # as recomputing activations does
            return args[0]
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tensor) and not hasattr(result, "blocks"):
            raise ValueError("This model reads its attention mask.")
        return result


def _by_block(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: BlockMask, is_causal: bool = False, **options: Any
) -> Tensor:
    sizes, outputs = [block.mask.shape[1] for block in attn_mask.blocks], []
    # On blocks this short, a CPU is more than twice as fast in fp32 as in bf16.
    parts = ((one.float() if one.is_cpu else one).split(sizes, 2) for one in (query, key, value))
    with torch.autocast("cpu", enabled=False):
        for block, *own in zip(attn_mask.blocks, *parts, strict=True):
            outputs += block.attend(*own, **options)
    return torch.cat(outputs, 2).to(value.dtype)


def reach(model: Any) -> int:
    """The longest row of a tree. Its mask replaces the model's own, so it must fit in any sliding window."""
    config = model.config.get_text_config()
    sizes = (getattr(config, name, None) for name in _WINDOWS)
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=sys.maxsize)


def _sorted(rows: Rows) -> Iterator[tuple[int, int]]:
    """Each row's index, and the tokens that it shares with the one before. With none, it begins a tree."""
    last: list[int] = []
    for index in sorted(range(len(rows)), key=rows.__getitem__):
        shared, last = len(commonprefix([last, rows[index]])), rows[index]
        yield index, shared * (shared >= _LEAST_SHARED * len(last))


def size(rows: Rows) -> int:
    return sum(len(rows[index]) - shared for index, shared in _sorted(rows))


def usual_prefix(rows: Rows) -> int:
    """The length that half of the rows share with another."""
    return sorted(shared for _, shared in _sorted(rows))[len(rows) // 2]


def groups(rows: Rows, most: int, prefix: int = 0) -> list[list[int]]:
    """The rows' indices, in groups of at most `most` nodes besides a shared prefix of at most `prefix`.

    A longer row stands alone.
    """
    found: list[list[int]] = []
    nodes = spared = 0
    after_root = False
    for index, shared in _sorted(rows):
        nodes += len(rows[index]) - shared
        spared = max(spared, min(shared, prefix) * after_root)
        after_root = not shared
        if found and nodes - spared <= most:
            found[-1].append(index)
        else:
            found.append([index])
            nodes, spared, after_root = len(rows[index]), 0, True
    return found


def tree_inputs(
    rows: Rows, placement: Placement, in_blocks: bool, in_reach: bool = False
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The model's inputs, and on the host, the nodes of each row's tokens.

    A lone row that is `in_reach` gets a mask too: to make its own, the model would wait for a GPU.
    """
    ids: list[int] = []
    positions: list[int] = []
    roots: list[range] = []  # the nodes of each tree's first row
    paths, path = {}, torch.arange(0)
    # Nodes are numbered depth first, so those that see a node are the ones from it up to its end.
    ends = torch.zeros(sum(map(len, rows)), dtype=torch.long)
    for index, shared in _sorted(rows):
        row = rows[index]
        new = range(len(ids), len(ids) + len(row) - shared)
        paths[index] = path = torch.cat([path[:shared], torch.arange(new.start, new.stop)])
        ends[path] = new.stop
        ids += row[shared:]
        positions += range(shared, len(row))
        roots += [] if shared else [new]
    device, ends = placement.device, ends[: len(ids)]
    inputs = {
        "input_ids": sent(torch.tensor([ids]), device),
        "position_ids": sent(torch.tensor([positions]), device),
    }
    if in_blocks and (len(rows) > 1 or (in_reach and not inputs["input_ids"].is_cpu)):
        inputs["attention_mask"] = BlockMask.of(_blocks(roots, ends, placement))
    elif len(rows) > 1:  # a row alone may be of any length, and takes the model's own mask
        inputs["attention_mask"] = _mask(ends, 0, device)[None, None]
    return inputs, [paths[index] for index in range(len(rows))]


def _blocks(roots: list[range], ends: Tensor, placement: Placement) -> list[Block]:
    on_cpu = placement.device.type == "cpu"
    small, firsts = _SMALL_BLOCK_ON_CPU if on_cpu else _SMALL_BLOCK, roots[:1]
    for root in roots[1:]:
        if ends[root.start] - firsts[-1].start > small:
            firsts.append(root)
    blocks = []
    for first, following in pairwise([*firsts, range(len(ends), 0)]):
        own = ends[first.start : following.start] - first.start
        causal = len(first) if len(first) >= min(_SHORT_ROW, len(own)) else 0
        mask = _mask(own, causal, placement.device)
        blocks.append(Block(causal, mask if on_cpu else mask.to(placement.frozen_dtype)))
    return blocks


def _mask(ends: Tensor, first_query: int, device: torch.device) -> Tensor:
    """[queries, keys]."""
    keys = torch.arange(len(ends), device=device)
    queries = keys[first_query:, None]
    return torch.where(
        (keys <= queries) & (queries < sent(ends, device)), 0.0, torch.finfo(torch.bfloat16).min
    )
