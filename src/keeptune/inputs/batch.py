"""The batch that every objective takes: inputs, stable row ids, and a weight per target."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from keeptune.inputs.encode import Tokens


@dataclass(frozen=True)
class Batch:
    """Prompt masks, padding and token selection are all weights; the loss is their weighted mean.

    For a language model `targets[b, t]` is the token that follows position t. A negative target ~i stands
    for a teacher's distribution, row i of `soft_targets`.
    """

    inputs: dict[str, Tensor]  # each [rows, ...]
    targets: Tensor  # [rows, positions], or [rows] where a row has one target
    weights: Tensor  # shaped like targets
    row_ids: Tensor  # [rows]
    soft_targets: Tensor | None = None

    def __len__(self) -> int:
        return len(self.row_ids)

    @property
    def on_host(self) -> "Batch":
        """To read values from. A batch that `to` sent remembers them, so the host need not wait for a GPU."""
        return self if self.weights.is_cpu else vars(self).get("_sent_from") or self.to(torch.device("cpu"))

    def at_targets(self, values: Tensor) -> Tensor:
        """`values[self.weights != 0]`, without waiting for a GPU to count them."""
        return values[tuple(sent(self.on_host.weights.nonzero().T, values.device))]

    def tokens_of(self, row: int) -> list[int]:
        """The token ids of one row, without its padding."""
        inputs = self.on_host.inputs
        return inputs["input_ids"][row, : int(inputs["attention_mask"][row].sum())].tolist()

    def rows(self) -> list[list[int]]:
        return [*map(self.on_host.tokens_of, range(len(self)))]

    def examples(self) -> list[Tokens]:
        """The inverse of `collate`."""
        rows = zip(self.rows(), (self.weights != 0).tolist(), strict=True)
        return [Tokens(ids, [False, *trained[: len(ids) - 1]]) for ids, trained in rows]

    def with_weights(self, weights: Tensor) -> "Batch":
        return replace(self, weights=weights)

    def select(self, rows: list[int]) -> "Batch":
        inputs = {name: tensor[rows] for name, tensor in self.inputs.items()}
        return Batch(inputs, self.targets[rows], self.weights[rows], self.row_ids[rows], self.soft_targets)

    def to(self, device: torch.device) -> "Batch":
        inputs = {name: sent(tensor, device) for name, tensor in self.inputs.items()}
        targets, weights, row_ids = (sent(one, device) for one in (self.targets, self.weights, self.row_ids))
        soft = None if self.soft_targets is None else sent(self.soft_targets, device)
        moved = Batch(inputs, targets, weights, row_ids, soft)
        if self.weights.is_cpu:
            vars(moved)["_sent_from"] = self  # not a field, so that a changed copy does not inherit it
        return moved


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, for which the host does not wait until a GPU has finished its earlier work."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def joined(batches: Sequence[Batch]) -> Batch:
    """Concatenate batches of tokens. The row ids of the result count from 0."""
    width = max(batch.weights.shape[1] for batch in batches)

    def stacked(tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([functional.pad(tensor, (0, width - tensor.shape[1])) for tensor in tensors])

    tables: list[Tensor] = []
    targets = []
    for batch in batches:
        targets.append(batch.targets - sum(map(len, tables)) * (batch.targets < 0))
        tables += [] if batch.soft_targets is None else [batch.soft_targets]
    return Batch(
        {name: stacked(batch.inputs[name] for batch in batches) for name in batches[0].inputs},
        stacked(targets),
        stacked(batch.weights for batch in batches),
        torch.arange(sum(map(len, batches))),
        torch.cat(tables) if tables else None,
    )


def collate(examples: Sequence[Tokens], row_ids: Sequence[int] | None = None) -> Batch:
    """Pad on the right. Padding is known by position, never by id: the pad token may be the end token."""
    shape = len(examples), max(map(len, examples))
    ids, mask = torch.zeros(shape, dtype=torch.long), torch.zeros(shape, dtype=torch.long)
    targets, weights = torch.zeros(shape, dtype=torch.long), torch.zeros(shape)
    for row, example in enumerate(examples):
        length = len(example)
        ids[row, :length] = torch.tensor(example.ids)
        mask[row, :length] = 1
        targets[row, : length - 1] = ids[row, 1:length]
        weights[row, : length - 1] = torch.tensor(example.trained[1:])
    rows = torch.arange(len(examples)) if row_ids is None else torch.tensor(row_ids)
    return Batch({"input_ids": ids, "attention_mask": mask}, targets, weights, rows)
