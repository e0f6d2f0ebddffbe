"""How much memory training needs on each device, calculated from the model's config alone."""

from dataclasses import dataclass, replace
from typing import Any

GIB = 1 << 30
_SPARE = 1.2  # for what the calculation leaves out, such as the allocator's waste
_TRAINED = 16  # bytes: a weight, its gradient and Adam's two moments, in fp32
_FOUR_BIT = 0.52  # bytes, with the scales
_FROZEN = {"fp32": 4, "bf16": 2}
_ACTIVATIONS = {"fp32": 120, "bf16": 72}  # bytes that a block keeps, for each token and unit of width
_LORA_SIDES = 20  # the inputs and outputs of a block's linear layers, in widths
_LOGITS = 12  # bytes for each token and word of the vocabulary: a teacher's logits, or measuring's
_FEWEST_TOKENS = 64


@dataclass(frozen=True)
class Footprint:
    parameters: int
    config: Any  # of the text model
    precision: str
    lora: int = 0
    teachers: float = 0  # frozen models that are kept; under LoRA, the first shares the trained one's weights
    copies: int = 0  # of the trained weights, in fp32, that methods hold
    merges: bool = False  # a method changes the weights under the adapter, in an fp32 copy of its own
    four_bit: bool = False
    checkpointing: bool = False
    processes: int = 1
    fsdp: bool = False
    prefix: int = 0  # tokens that the rows share, which a micro-batch holds on top of its own

    @property
    def width(self) -> int:
        return getattr(self.config, "hidden_size", 4096)

    @property
    def _blocks(self) -> int:
        return getattr(self.config, "num_hidden_layers", 32)

    @property
    def weights(self) -> float:
        """Bytes that do not grow with the batch."""
        tables = 1 if getattr(self.config, "tie_word_embeddings", False) else 2
        embeddings = min(self.parameters, tables * self.config.vocab_size * self.width)
        if self.lora:
            trained, stored = self.lora * _LORA_SIDES * self.width * self._blocks, _FROZEN[self.precision]
            copy = (_FOUR_BIT if self.four_bit else stored) * (self.parameters - embeddings)
            bases = 1 + self.teachers if self.fsdp else max(1, self.teachers)
            frozen = bases * (copy + stored * embeddings) + 4 * self.merges * (self.parameters - embeddings)
        else:
            trained, stored, frozen = self.parameters, 4, 4 * self.teachers * self.parameters
        # Autocast keeps the weights that it has rounded. FSDP rounds a block as it gathers it.
        rounded = 2 * (self.precision == "bf16" and not self.fsdp)
        held = frozen + trained * (_TRAINED + 4 * self.copies + rounded)
        if self.fsdp:
            # The embeddings and two blocks are whole at a time, with their gradients.
            whole = embeddings + 2 * (self.parameters - embeddings) / self._blocks
            return held / self.processes + whole * (stored if self.lora else 2 * stored)
        return held + 4 * trained * (self.processes > 1)  # DDP's buckets

    @property
    def per_token(self) -> float:
        block = _ACTIVATIONS[self.precision] * self.width
        kept = block + 4 * self.width * self._blocks if self.checkpointing else block * self._blocks
        return kept + _LOGITS * self.config.vocab_size

    def total(self, tokens: int) -> float:
        return self.weights + (tokens + self.prefix) * self.per_token

    def fits(self, tokens: int, free: int) -> bool:
        return _SPARE * self.total(tokens) <= free

    def fitted(self, free: int, row: int, most: int, may_checkpoint: bool) -> tuple["Footprint", int]:
        """With the tokens of a micro-batch: `most`, halved until it fits. No part is less than a `row`."""
        need = self
        if may_checkpoint and not self.fits(row, free):
            lighter = replace(self, checkpointing=True)
            need = lighter if lighter.fits(row, free) else self
        tokens = most
        while tokens > max(row, _FEWEST_TOKENS) and not need.fits(tokens, free):
            tokens //= 2
        return need, tokens
