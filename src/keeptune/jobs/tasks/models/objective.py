"""Rows of several tasks as one batch, and their loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from keeptune import processes
from keeptune.inputs.batch import Batch
from keeptune.inputs.rows import Labelled
from keeptune.models.modes import evaluating
from keeptune.models.objectives import Prediction
from keeptune.models.placement import Placement
from keeptune.models.shares import shares

TASK = "task"  # among a batch's inputs: [rows]


def encode(rows: Sequence[Labelled], labels: Sequence[str], task: int, tokenizer: Any, length: int) -> Batch:
    """Every row is padded to `length`, so batches can be joined. An unknown label becomes -1."""
    encoded = [
        tokenizer(
            row.text, row.pair, truncation=True, max_length=length, padding="max_length", padding_side="right"
        )
        for row in rows
    ]
    inputs = {name: torch.tensor([one[name] for one in encoded]) for name in encoded[0]}
    index = {label: place for place, label in enumerate(labels)}
    targets = torch.tensor([index.get(row.label, -1) for row in rows])
    return Batch(
        inputs | {TASK: torch.full((len(rows),), task)},
        targets,
        torch.ones(len(rows)),
        torch.arange(len(rows)),
    )


def joined(batches: Sequence[Batch]) -> Batch:
    targets = torch.cat([batch.targets for batch in batches])
    inputs = {name: torch.cat([batch.inputs[name] for batch in batches]) for name in batches[0].inputs}
    return Batch(inputs, targets, torch.cat([batch.weights for batch in batches]), torch.arange(len(targets)))


@dataclass(frozen=True)
class TaskObjective:
    placement: Placement
    micro_batch_tokens: int

    def split(self, batch: Batch) -> list[Batch]:
        """Each part has rows of one task, and of like length."""
        lengths, tasks = batch.inputs["attention_mask"].sum(1).tolist(), batch.inputs[TASK].tolist()
        groups: list[list[int]] = []
        for row in sorted(range(len(batch)), key=lambda row: (tasks[row], -lengths[row])):
            first = groups[-1][0] if groups else row
            if (
                groups
                and tasks[first] == tasks[row]
                and (len(groups[-1]) + 1) * lengths[first] <= self.micro_batch_tokens
            ):
                groups[-1].append(row)
            else:
                groups.append([row])
        parts = []
        for group in groups:
            part = batch.select(group)
            inputs = {
                name: one[:, : lengths[group[0]]] if one.ndim > 1 else one
                for name, one in part.inputs.items()
            }
            parts.append(Batch(inputs, part.targets, part.weights, part.row_ids).to(self.placement.device))
        return parts

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        with self.placement.autocast():
            return model(tokens_of(batch), int(batch.inputs[TASK][0])).float()

    def predict(self, model: nn.Module, batch: Batch) -> Prediction:
        logits = self.logits(model, batch)
        return Prediction(functional.cross_entropy(logits, batch.targets, reduction="none"), logits)

    def answers(self, model: nn.Module, batch: Batch) -> Tensor:
        """[rows, labels]: the logits for the rows of one task, in the order of their ids."""
        with evaluating(model):
            own = [
                (part.row_ids.cpu(), self.logits(model, part).cpu()) for part, _ in shares(self, model, batch)
            ]
        ids, logits = map(torch.cat, zip(*processes.pooled(own), strict=True))
        return logits[ids.argsort()]


def tokens_of(batch: Batch) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in batch.inputs.items() if name != TASK}
