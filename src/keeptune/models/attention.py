"""Attention over packed rows, one row at a time.

Transformers keeps packed rows apart with a mask, so every token still pays for all the others. Given
`ROW_LENGTHS`, only the blocks on the mask's diagonal are computed. Any other call passes through as it is.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from keeptune.models.products import through_onednn

ROW_LENGTHS = "keeptune_row_lengths"  # a keyword of the model's forward pass
_FEW_ROWS = 8
_BLOCK_TOKENS = 48  # below this, a call costs more than its products
_SHORT_ROWS = range(12, 161)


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


def _kernel_for(length: int) -> AbstractContextManager[object]:
    """The fused kernel makes hundreds of tiny products, and each costs oneDNN more to begin than to do."""
    return sdpa_kernel(SDPBackend.MATH) if length in _SHORT_ROWS and through_onednn() else nullcontext()


@cache
def register() -> None:
    """For good, since a layer that is recomputed for its gradient must do as it did the first time."""
    whole = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def by_row(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
    ) -> Any:
        lengths = options.pop(ROW_LENGTHS, None)
        if lengths and len(lengths) == 1:
            with _kernel_for(lengths[0]):
                return whole(module, query, key, value, *rest, **options)
        mask = rest[0] if rest else None  # [1, 1, tokens, tokens]; it may hold a sliding window too
        square = lengths and mask is not None and mask.shape[-2:] == (sum(lengths),) * 2
        if not square or any(isinstance(one, Tensor) and one.ndim > 2 for one in options.values()):
            return whole(module, query, key, value, *rest, **options)
        assert mask is not None
        masks = [band.split(lengths, -1)[row] for row, band in enumerate(mask.split(lengths, -2))]
        # On rows this short, a processor is more than twice as fast in fp32 as in bf16.
        rows = zip(*(one.float().split(lengths, 2) for one in (query, key, value)), masks, strict=True)
        outputs = []
        for length, row in zip(lengths, rows, strict=True):
            with torch.autocast("cpu", enabled=False), _kernel_for(length):
                outputs.append(whole(module, *row, *rest[1:], **options)[0])
        return torch.cat(outputs, 1).to(value.dtype), None

    ALL_ATTENTION_FUNCTIONS["sdpa"] = by_row
