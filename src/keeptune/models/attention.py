"""Attention over packed rows, one row at a time.

Transformers keeps packed rows apart with a mask, so every token still pays for all the others. Given
`ROW_LENGTHS`, only the blocks on the mask's diagonal are computed. Any other call passes through as it is.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

ROW_LENGTHS = "keeptune_row_lengths"  # a keyword of the model's forward pass
_FEW_ROWS = 8
_BLOCK_TOKENS = 48  # below this, a call costs more than its products


def blocks(lengths: list[int]) -> list[int]:
    """Where rows are many, short neighbours share a block. The mask still keeps them apart."""
    if len(lengths) <= _FEW_ROWS:
        return lengths
    joined: list[int] = []
    for length in lengths:
        if joined and joined[-1] + length <= _BLOCK_TOKENS:
            joined[-1] += length
        else:
            joined.append(length)
    return joined


@cache
def register() -> None:
    """For good, since a layer that is recomputed for its gradient must do as it did the first time."""
    whole = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def by_row(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
    ) -> Any:
        lengths = options.pop(ROW_LENGTHS, None)
        mask = rest[0] if rest else None  # [1, 1, tokens, tokens]; it may hold a sliding window too
        square = lengths and mask is not None and mask.shape[-2:] == (sum(lengths),) * 2
        if not square or any(isinstance(one, Tensor) and one.ndim > 2 for one in options.values()):
            return whole(module, query, key, value, *rest, **options)
        assert mask is not None
        masks = [band.split(lengths, -1)[row] for row, band in enumerate(mask.split(lengths, -2))]
        # On rows this short, a processor is more than twice as fast in fp32 as in bf16.
        rows = zip(*(one.float().split(lengths, 2) for one in (query, key, value)), masks, strict=True)
        with torch.autocast("cpu", enabled=False):
            outputs = [whole(module, *row, *rest[1:], **options)[0] for row in rows]
        return torch.cat(outputs, 1).to(value.dtype), None

    ALL_ATTENTION_FUNCTIONS["sdpa"] = by_row
