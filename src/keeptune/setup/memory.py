"""How much memory a job needs on each device, counted on a copy of the model that has shapes and no weights.

The weights, and those that LoRA adds, are exact. The activations follow from each block's layers.
"""

import json
import sys
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from keeptune.models import adapters, tree
from keeptune.models.losses import positions_at_once
from keeptune.models.placement import Placement
from keeptune.models.sharding import blocks_of

GIB = 1 << 30
SPARE = 1.2  # for the error of the calculation, and the allocator's waste
_FOUR_BIT = 0.52  # bytes, with the scales
_FEWEST_TOKENS, _MOST_TOKENS_ON_GPU = 64, 8192
# Bytes for each position and word of the vocabulary: in measuring, in a loss that holds all the logits, in
# such a loss on a teacher's soft targets, and what a cap adds to either loss.
_READ_LOGITS, _WHOLE_LOGITS, _SOFT_LOGITS, _CAPPED_LOGITS = 8, 12, 25, 3
# A model with one of these settings changes the logits after its head, so the two cannot be fused.
_CAPS = "final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"
_SCALES = "logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier"
_EXPERTS_A_TOKEN = "num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk"


@dataclass(frozen=True)
class Footprint:
    shell: Any  # the model, on the meta device
    placement: Placement
    lora: int = 0
    lora_options: dict[str, Any] = field(default_factory=dict)
    teachers: float = 0  # frozen models that are kept; under LoRA, the first shares the trained one's weights
    copies: int = 0  # of the trained weights, in fp32, that methods hold
    merges: bool = False  # a method changes the weights under the adapter, in an fp32 copy of its own
    whole_logits: bool = False  # the task's loss needs them, whatever the model
    fuses: bool = True  # the head can be fused with a loss, unless the model changes its logits
    soft_targets: bool = False
    targets: int = sys.maxsize  # the most positions of a pass that have a loss, and so logits
    four_bit: bool = False
    checkpointing: bool = False
    prefix: int = 0  # tokens that the rows share, which a micro-batch holds on top of its own
    free: int = 0  # the bytes that it was `fitted` to

    @cached_property
    def trained(self) -> int:
        model = _trainable(self.shell, self.lora, json.dumps(self.lora_options))
        return sum(one.numel() for one in model.parameters() if one.requires_grad)

    @cached_property
    def weights(self) -> float:
        """Bytes of the models themselves."""
        every, linear = _size(self.shell), _linear_size(self.shell)
        if not self.lora:
            return 4 * (every + self.teachers * every) / self._shards
        bases = 1 + self.teachers if self.placement.fsdp else max(1, self.teachers)
        base = stored_bytes(self.shell, self._stored, self.four_bit)
        return (bases * base + 4 * self.merges * linear + 4 * self.trained) / self._shards

    @property
    def optimiser(self) -> float:
        """Bytes of the gradients, Adam's two moments, the methods' copies and DDP's buckets."""
        buckets = self.placement.processes > 1 and not self.placement.fsdp
        return 4 * self.trained * (3 + self.copies + buckets) / self._shards

    def working(self, tokens: int) -> float:
        """Bytes that a pass over so many tokens adds, in training or in measuring."""
        tokens += self.prefix
        blocks = [self._block(block, tokens) for block in self._blocks] or [0]
        # The backward pass of a block makes gradients beside what it kept.
        kept, backward = sum(blocks), 0.3 * max(blocks)
        if self.checkpointing:
            kept, backward = len(blocks) * tokens * self._width * self._stored, 1.3 * max(blocks)
        if self.placement.fsdp:
            # What is outside the blocks is whole throughout, and so are two blocks, with their gradients.
            sizes = [*map(_size, self._blocks)] or [0]
            whole = _size(self.shell) - sum(sizes) + 2 * max(sizes)
            kept += whole * (self._computed if self.lora else 2 * self._computed + 4)
        elif self._computed == 2:
            kept += 2 * self.trained  # autocast keeps the weights that it has rounded
        # Between steps the gradients are gone. In full tuning, an offloaded teacher takes their room.
        targets = min(tokens, self.targets)
        measuring = _READ_LOGITS * targets * self._words - 4 * self.trained * bool(self.lora) / self._shards
        return max(kept + max(backward, self._loss(targets)), measuring)

    def total(self, tokens: int) -> float:
        return self.weights + self.optimiser + self.working(tokens)

    def fits(self, tokens: int, free: int) -> bool:
        return SPARE * self.total(tokens) <= free

    def recomputing(self, allowed: bool) -> "Footprint":
        able = allowed and self.shell.supports_gradient_checkpointing
        return replace(self, checkpointing=True) if able else self

    def most_tokens(self, free: int, limit: int) -> int:
        """The longest pass that fits, up to `limit`."""
        return bisect_left(range(1, limit + 1), True, key=lambda tokens: not self.fits(tokens, free))

    def fitted(self, free: int, row: int, usual: int, may_checkpoint: bool) -> tuple["Footprint", int]:
        """With the tokens of a micro-batch, which is never less than a `row`. If nothing fits, the least."""
        need = replace(self, free=free).recomputing(may_checkpoint and not self.fits(row, free))
        # Each pass reads every weight, so a GPU wants few. That holds while attention takes rows one by one.
        linear = not self._eager and row <= tree.reach(self.shell)
        tokens = max(usual, _MOST_TOKENS_ON_GPU) if linear and self.placement.device.type == "cuda" else usual
        while tokens > max(row, _FEWEST_TOKENS) and not need.fits(tokens, free):
            tokens //= 2
        return need, tokens

    def _block(self, block: nn.Module, tokens: int) -> float:
        """The bytes that a block keeps for its backward pass."""
        width, heads = self._width, getattr(self._config, "num_attention_heads", 1)
        active = next(filter(None, (getattr(self._config, name, None) for name in _EXPERTS_A_TOKEN)), 1)
        each = fixed = 0.0  # for each token, and for the whole pass
        for layer in block.modules():
            own = list(layer.parameters(recurse=False))
            if isinstance(layer, nn.Linear | Conv1D):
                outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
                # Its output and what is made of that, and under autocast its own copy of the input.
                each += self._computed * 2 * outputs + (self._computed == 2) * 2 * min(inputs, width)
            elif stacks := [one for one in own if one.ndim == 3 and width in one.shape[1:]]:
                # Experts, [experts, outputs, inputs]. Autocast passes their products by.
                inner = sum(one[0].numel() for one in stacks) / width
                each += self._stored * active * (4 / 3 * inner + 2 * width)
                if self.lora and "target_parameters" not in self.lora_options:
                    fixed += self._stored * sum(map(torch.numel, stacks))  # LoRA is added into a copy
            elif own and own[0].ndim == 1:  # a norm, in fp32, of the whole width or of each head
                size = len(own[0]) * (1 if len(own[0]) >= width else heads)
                each += 4 * min(size, width) * (1 if self.lora else 2)
        if self._eager:
            each += 8 * heads * tokens  # the scores, before and after the softmax
        return fixed + tokens * each

    def _loss(self, tokens: int) -> float:
        """The logits that are held at once, and the gradient of the head."""
        head = 0 if self.lora else 4 * self._words * self._width
        capped = any(getattr(self._config, name, None) for name in _CAPS)
        scaled = any(getattr(self._config, name, None) not in (None, 1) for name in _SCALES)
        unfused = capped or scaled or not self.fuses
        if self.whole_logits or unfused:
            # Rows with soft targets take the fused loss where there is one, whatever the task's rows take.
            each = _SOFT_LOGITS if self.soft_targets and unfused else _WHOLE_LOGITS
            return (each + capped * _CAPPED_LOGITS) * tokens * self._words
        positions = min(tokens, positions_at_once(self.placement.device, self._words))
        # Under autocast, each is made in bf16 first.
        return (4 * positions * self._words + head) * (2 if self._computed == 2 else 1)

    @cached_property
    def _config(self) -> Any:
        return self.shell.config.get_text_config()

    @cached_property
    def _blocks(self) -> list[nn.Module]:
        return blocks_of(self.shell.get_decoder()) or blocks_of(self.shell)

    @property
    def _eager(self) -> bool:
        return self._config._attn_implementation == "eager" and hasattr(self._config, "num_attention_heads")

    @property
    def _width(self) -> int:
        return getattr(self._config, "hidden_size", None) or self.shell.get_input_embeddings().embedding_dim

    @cached_property
    def _words(self) -> int:
        head = self.shell.get_output_embeddings()
        return 1 if head is None else len(head.weight)

    @property
    def _computed(self) -> int:
        """The bytes of a number in a product."""
        return self.placement.frozen_dtype.itemsize

    @property
    def _stored(self) -> int:
        """The bytes of one of the model's own weights, and of a number that passes between its blocks."""
        return self._computed if self.lora else 4

    @property
    def _shards(self) -> int:
        return self.placement.processes if self.placement.fsdp else 1


def stored_bytes(shell: Any, itemsize: int, four_bit: bool) -> float:
    """Of a frozen model. bitsandbytes takes only linear layers, so experts stay as they are."""
    packed = _linear_size(shell) * four_bit
    return _FOUR_BIT * packed + itemsize * (_size(shell) - packed)


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _linear_size(shell: Any) -> int:
    head = shell.get_output_embeddings()
    layers = (one for one in shell.modules() if isinstance(one, nn.Linear | Conv1D) and one is not head)
    return sum(layer.weight.numel() for layer in layers)


@lru_cache(maxsize=2)
def _trainable(shell: Any, rank: int, options: str) -> Any:
    with torch.device("meta"):
        return adapters.trainable(shell, rank, seed=0, **json.loads(options))
