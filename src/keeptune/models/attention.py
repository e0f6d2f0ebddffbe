"""Attention in blocks, for rows that are read as one sequence.

Under an ordinary mask every token pays for all the others, and the mask grows with the square of the length.
`BlockMask` holds only the blocks on the diagonal. A model hands it to torch's attention like any mask, and
torch hands the call back here, so nothing in the model or in transformers is replaced.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from keeptune.models.products import through_onednn

_SHORT_BLOCKS = range(12, 161)


@dataclass(frozen=True)
class Block:
    """Neighbouring tokens that see no others. The first `causal` see all before them, and need no mask."""

    causal: int
    mask: Tensor  # [the other tokens, all tokens], added to the scores

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> list[Tensor]:
        """Each [1, heads, tokens, width]."""
        if not self.causal:
            return [scaled_dot_product_attention(query, key, value, self.mask, **options)]
        if not len(self.mask):
            return [scaled_dot_product_attention(query, key, value, is_causal=True, **options)]
        first = query[:, :, : self.causal], key[:, :, : self.causal], value[:, :, : self.causal]
        return [
            scaled_dot_product_attention(*first, is_causal=True, **options),
            scaled_dot_product_attention(query[:, :, self.causal :], key, value, self.mask, **options),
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
    # On blocks this short, a processor is more than twice as fast in fp32 as in bf16.
    parts = ((one.float() if one.is_cpu else one).split(sizes, 2) for one in (query, key, value))
    for block, size, *own in zip(attn_mask.blocks, sizes, *parts, strict=True):
        with ExitStack() as settings:
            settings.enter_context(torch.autocast("cpu", enabled=False))
            if size in _SHORT_BLOCKS and through_onednn():
                # The fused kernel makes hundreds of tiny products, and oneDNN is slow to begin each.
                settings.enter_context(sdpa_kernel(SDPBackend.MATH))
            outputs += block.attend(*own, **options)
    return torch.cat(outputs, 2).to(value.dtype)
