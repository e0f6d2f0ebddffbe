"""Objectives turn a batch into a loss. They are all that the loop knows of a model."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from keeptune import processes
from keeptune.inputs.batch import Batch, collate, sent
from keeptune.inputs.encode import document
from keeptune.models import tree
from keeptune.models.cpu_matmul import enable_onednn
from keeptune.models.losses import (
    RULED_OUT,
    can_fuse,
    forward_replaced,
    fused_loss,
    head_matrix,
    soft_losses,
    wanted,
)
from keeptune.models.modes import evaluating, has_activated_lora, without_dropout
from keeptune.models.placement import Placement
from keeptune.models.sharding import is_sharded

# For the trial of a fast path: what a model raises when it cannot take one, and how far a
# log-probability may be off in fp32.
REFUSALS = TypeError, ValueError, IndexError, AttributeError, RuntimeError
FP32_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Prediction:
    """One entry per target with a non-zero weight, in the order of `batch.targets[batch.weights != 0]`."""

    losses: Tensor  # [targets]
    logits: Tensor  # [targets, classes]

    def with_losses(self, losses: Tensor) -> "Prediction":
        return replace(self, losses=losses)


class Objective(Protocol):
    def split(self, batch: Batch) -> list[Batch]:
        """Micro-batches that each fit in memory, on the model's device."""
        ...

    def predict(self, model: nn.Module, batch: Batch) -> Prediction: ...

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """What `predict` gives as logits, for a method that needs no losses."""
        ...


class GroupObjective(ABC):
    """Mixed into an objective whose loss needs several rows at once, such as a better and a worse answer.

    The rows of a group share a row id. They stay in order, in one micro-batch of one process, and are read
    without dropout. Rows that methods add, such as the anchor's, still get the loss of `predict`.
    """

    @abstractmethod
    def task_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The sum over a micro-batch's groups."""

    def denominator(self, batch: Batch) -> float:
        """What that sum is divided by, for the step's whole batch."""
        return len(batch.row_ids.unique())


@dataclass(frozen=True)
class TokenObjective(ABC):
    """Cross-entropy on rows of tokens."""

    placement: Placement
    micro_batch_tokens: int
    packs: bool = False  # rows go end to end without padding, kept apart by their position ids

    def fitted(self, model: Any) -> "TokenObjective":
        return self

    def split(self, batch: Batch) -> list[Batch]:
        return [_trimmed(batch.select(rows)).to(self.placement.device) for rows in self._partition(batch)]

    def _partition(self, batch: Batch) -> list[list[int]]:
        """The rows of each micro-batch."""
        lengths = batch.inputs["attention_mask"].sum(1).tolist()
        parts: list[list[int]] = []
        for group in sorted(row_groups(self, batch), key=lambda rows: -max(lengths[row] for row in rows)):
            sizes = [lengths[row] for row in (*parts[-1], *group)] if parts else []
            if sizes and (sum(sizes) if self.packs else len(sizes) * max(sizes)) <= self.micro_batch_tokens:
                parts[-1] += group
            else:
                parts.append(group)
        if self.packs:
            # Only in the first pass do no gradients lie beside the activations, so the largest goes first.
            parts.sort(key=lambda rows: -sum(lengths[row] for row in rows))
        return parts

    def predict(self, model: nn.Module, batch: Batch) -> Prediction:
        logits, targets = self.logits(model, batch), wanted(batch)
        if targets.ndim > 1:
            return Prediction(soft_losses(targets, logits), logits)
        return Prediction(functional.cross_entropy(logits, targets, reduction="none"), logits)

    @abstractmethod
    def logits(self, model: Any, batch: Batch) -> Tensor: ...

    def everywhere(self, batch: Batch) -> Batch:
        """With a weight wherever the model predicts anything, for a loss that needs no target."""
        return batch


@dataclass(frozen=True)
class Classifier(TokenObjective):
    """A row ends with its label, which the model is not shown."""

    separator: int | None = None  # where the model has token types: the token that ends a pair's first text

    def fitted(self, model: Any) -> "Classifier":
        # A decoder finds the end of a row by the pad token, so without one it takes a row at a time.
        return self if model.config.pad_token_id is not None else replace(self, micro_batch_tokens=1)

    def logits(self, model: Any, batch: Batch) -> Tensor:
        """[rows with a weight, labels] in fp32."""
        mask = batch.inputs["attention_mask"]
        text = functional.pad(mask[:, 1:], (0, 1))  # [rows, positions]: the mask without the label
        inputs = {"input_ids": batch.inputs["input_ids"], "attention_mask": text}
        if model.config.pad_token_id is None:
            inputs = {name: tensor[:, :-1] for name, tensor in inputs.items()}
        else:
            inputs["input_ids"] = inputs["input_ids"].masked_fill(text == 0, model.config.pad_token_id)
        if self.separator is not None:
            ends = (inputs["input_ids"] == self.separator).long()
            inputs["token_type_ids"] = (ends.cumsum(1) - ends).clamp(max=1)
        with self.placement.autocast():
            return model(**inputs).logits[batch.weights.any(1)].float()


@dataclass(frozen=True)
class CausalLM(TokenObjective):
    """Next-token prediction. `fitted` turns on each fast path that gives the plain path's answer."""

    selects: bool = False  # the output head sees only the positions that carry loss
    fuses: bool = False  # where only the loss's sum is wanted, the logits are never held whole
    reach: int = 0  # rows up to this length are read as trees, which share their prefixes
    in_blocks: bool = False  # attention takes the trees one at a time
    # In training, a micro-batch has room for a shared prefix of this length on top of its tokens.
    prefix_tokens: int = field(default=0, repr=False)

    def fitted(self, model: Any) -> "CausalLM":
        """Try the fast paths on this very model: its family's name does not tell which are safe."""
        enable_onednn(model)
        size = model.get_input_embeddings().weight.shape[0]
        rows = [[(7 * index + 11 * row) % size for index in range(2, 8 - row)] for row in range(2)]
        batch = collate([document(ids) for ids in rows]).to(self.placement.device)
        # Rounding differs with the shapes, so a changed first row is what shows a leak.
        other = collate([document(rows[0][::-1]), document(rows[1])]).to(self.placement.device)
        second_row = slice(len(rows[0]) - 1, None)
        # In bf16, rounding alone moves some of a real model's log-probabilities by over a quarter.
        exact = self.placement.precision == "fp32"
        summary, tolerance = (torch.max, FP32_TOLERANCE) if exact else (torch.mean, 0.15)
        objective = self
        with evaluating(model):
            expected = log_probabilities(self.logits(model, batch))
            # An activated LoRA switches on once in a row, at tokens that the trial's rows lack.
            for path in ["selects"] if has_activated_lora(model) else ["selects", "packs"]:
                candidate = replace(objective, **{path: True})  # type: ignore[arg-type]
                try:
                    got = candidate.logits(model, batch)
                    beside_other = candidate.logits(model, other)
                    agrees = got.shape == expected.shape and (
                        summary((log_probabilities(got) - expected).abs()) <= tolerance
                        and torch.allclose(got[second_row], beside_other[second_row], atol=1e-5)
                    )
                except REFUSALS:
                    continue
                if agrees:
                    objective = candidate
            if objective.selects and objective.packs:
                alike = [rows[0] + row for row in (*rows, rows[0][::-1])]
                trees = collate([*map(document, [*alike, rows[1]])]).to(self.placement.device)
                expected = log_probabilities(self.logits(model, trees))
                for in_blocks in True, False:
                    candidate = replace(objective, reach=tree.reach(model), in_blocks=in_blocks)
                    try:
                        got = log_probabilities(candidate._tree_logits(model, trees))
                    except REFUSALS:
                        continue
                    if summary((got - expected).abs()) <= tolerance:
                        objective = candidate
                        break
            return replace(objective, fuses=objective.selects and objective._ends_with_head(model, batch))

    def _ends_with_head(self, model: Any, batch: Batch) -> bool:
        """Some families scale or cap the logits, which shows only on large ones."""
        head = model.get_output_embeddings()
        if not can_fuse(head):
            return False
        large = torch.linspace(-200, 200, head.out_features, device=self.placement.device)
        with forward_replaced(head, lambda hidden: large.repeat(*hidden.shape[:-1], 1)):
            logits = self.logits(model, batch)
        return logits.shape[1:] == large.shape and bool((logits == large).all())

    def _partition(self, batch: Batch) -> list[list[int]]:
        packed = super()._partition(batch)
        if not (self.packs and self.reach and tree.size(rows := batch.rows()) < sum(map(len, rows))):
            return packed
        if len(groups := row_groups(self, batch)) == len(rows):
            return min(self.trees(rows), packed, key=len)
        # Sorting the rows by prefix could separate a group, so whole groups are sorted.
        parts: list[list[int]] = []
        for group in sorted(groups, key=lambda group: rows[group[0]]):
            if parts and len(self.trees([rows[row] for row in (*parts[-1], *group)])) == 1:
                parts[-1] += group
            else:
                parts.append(group)
        return min(parts, packed, key=len)

    def trees(self, rows: tree.Rows) -> list[list[int]]:
        """The rows' indices, in groups that are each read in one pass."""
        if not (self.in_blocks and max(map(len, rows)) <= self.reach):
            return tree.groups(rows, min(self.micro_batch_tokens, self.reach))
        prefix = self.prefix_tokens if torch.is_grad_enabled() else sys.maxsize
        return tree.groups(rows, self.micro_batch_tokens, prefix)

    def _as_trees(self, rows: tree.Rows) -> bool:
        if not (self.packs and self.reach):
            return False
        if self.in_blocks:
            return max(map(len, rows)) <= self.reach
        return tree.size(rows) <= min(self.reach, sum(map(len, rows)) - 1)

    def _tree_logits(self, model: Any, batch: Batch) -> Tensor:
        batch = batch.on_host
        inputs, paths = tree.tree_inputs(batch.rows(), self.placement, self.in_blocks, in_reach=True)
        scored = (batch.weights != 0)[batch.inputs["attention_mask"].bool()]
        with self.placement.autocast():
            return _selected_logits(model, inputs, torch.cat(paths)[scored])

    def everywhere(self, batch: Batch) -> Batch:
        return batch.with_weights(batch.inputs["attention_mask"].float())

    def logits(self, model: Any, batch: Batch) -> Tensor:
        """[targets, vocabulary] in fp32."""
        if self._as_trees(batch.rows()):
            return self._tree_logits(model, batch)
        host = batch.on_host
        inputs, scored = batch.inputs, host.weights != 0  # [rows, positions]
        if self.packs:
            # Transformers keeps packed rows apart only with no attention mask and no cache.
            real = host.inputs["attention_mask"].bool()
            packed = {"input_ids": host.inputs["input_ids"], "position_ids": real.cumsum(1) - 1}
            inputs = {name: sent(one[real][None], self.placement.device) for name, one in packed.items()}
            scored = scored[real][None]
        places = scored.flatten().nonzero()[:, 0]
        if not self.selects:
            with self.placement.autocast():
                logits = model(**inputs, use_cache=False).logits
            # A prompt-tuning adapter puts positions of its own in front.
            return _at(logits[:, -scored.shape[1] :], places).float()
        with self.placement.autocast():
            return _selected_logits(model, inputs, places)


def _at(values: Tensor, places: Tensor) -> Tensor:
    """Of `values` [rows, positions, width], those at `places`, which count through all the rows."""
    return values.flatten(0, 1)[sent(places, values.device)]


def _selected_logits(model: Any, inputs: dict[str, Tensor], places: Tensor) -> Tensor:
    """[targets, vocabulary] in fp32. The output head sees only the positions at `places`."""
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: _at(args[0], places)[None]):
        return model(**inputs, use_cache=False).logits.squeeze(0).float()


def log_probabilities(logits: Tensor) -> Tensor:
    """Finite even for a token that is ruled out, so that two can be subtracted."""
    return logits.log_softmax(-1).clamp(min=RULED_OUT)


def row_groups(objective: Objective, batch: Batch) -> list[list[int]]:
    """The indices of the rows that must stay together."""
    groups: dict[int, list[int]] = {}
    keys = batch.row_ids.tolist() if isinstance(objective, GroupObjective) else range(len(batch))
    for row, key in enumerate(keys):
        groups.setdefault(key, []).append(row)
    return list(groups.values())


def local_micro_batches(objective: Objective, model: nn.Module, batch: Batch) -> list[tuple[Batch, int]]:
    """This process's micro-batches, each with the factor for its loss.

    Gradients are averaged over the processes, so the factor is their number. A sharded model runs only
    when all run it, so a process with fewer micro-batches gets dummy ones, whose factor is 0.
    """
    count = processes.count()
    if count == 1:
        return [(part, 1) for part in objective.split(batch)]
    mask = batch.inputs.get("attention_mask")
    lengths = [1] * len(batch) if mask is None else mask.sum(1).tolist()
    groups = sorted(row_groups(objective, batch), key=lambda rows: sum(lengths[row] for row in rows))
    # The longest first, to the processes 0, 1, 2, 2, 1, 0 and so on, which evens out their tokens.
    turns = processes.index(), 2 * count - 1 - processes.index()
    own = (group for place, group in enumerate(reversed(groups)) if place % (2 * count) in turns)
    rows = sorted(row for group in own for row in group)
    parts = [(part, count) for part in (objective.split(batch.select(rows)) if rows else [])]
    if is_sharded(model) and (lacking := max(processes.gathered(len(parts))) - len(parts)):
        parts += [(objective.split(batch.select(groups[0]))[0], 0)] * lacking
    return parts


def local_losses(objective: Objective, model: Any, batch: Batch, scale: float = 1.0) -> Iterator[Tensor]:
    """This process's part of scale · Σ weight · loss, a micro-batch at a time."""
    for part, factor in local_micro_batches(objective, model, batch):
        yield factor * scale * summed_loss(objective, model, part)


def local_task_losses(objective: Objective, model: Any, batch: Batch, scale: float = 1.0) -> Iterator[Tensor]:
    """The same for rows of the new data, by `task_loss`. Differentiate each before asking for the next."""
    with task_mode(objective, model):
        for part, factor in local_micro_batches(objective, model, batch):
            yield factor * scale * task_loss(objective, model, part)[0]


def task_mode(objective: Objective, model: nn.Module) -> AbstractContextManager[None]:
    """A group's loss is a small difference between its rows, which the noise of dropout would swamp."""
    return without_dropout(model) if isinstance(objective, GroupObjective) else nullcontext()


def total_loss(model: nn.Module, objective: Objective, batches: Sequence[Batch]) -> float:
    """The sum of `task_loss` over all processes, without gradients or dropout."""
    with evaluating(model):
        own = sum(float(loss) for batch in batches for loss in local_task_losses(objective, model, batch))
    return fmean(processes.gathered(own))


def task_loss(objective: Objective, model: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """The sum over a micro-batch of the new data, for a step to divide by `denominator`, and any terms."""
    if isinstance(objective, GroupObjective):
        return objective.task_loss(model, batch), None
    return summed_loss_and_terms(objective, model, batch)


def denominator(objective: Objective, batch: Batch) -> float:
    if isinstance(objective, GroupObjective):
        return objective.denominator(batch)
    return float(batch.weights.sum()) or 1.0


def summed_loss(objective: Objective, model: Any, batch: Batch) -> Tensor:
    """Σ weight · loss over a micro-batch."""
    return summed_loss_and_terms(objective, model, batch)[0]


def summed_loss_and_terms(objective: Objective, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """The terms [targets] have no gradient."""
    weights = batch.at_targets(batch.weights)
    if not (
        isinstance(objective, CausalLM)
        and objective.fuses
        and can_fuse(head := model.get_output_embeddings())
    ):
        terms = objective.predict(model, batch).losses * weights
        return terms.sum(), terms.detach()
    terms = weights
    with head_matrix(model.get_input_embeddings(), head) as matrix:

        def loss_as_logits(hidden: Tensor) -> Tensor:
            nonlocal terms
            total, terms = fused_loss(hidden[0], matrix(), head.bias, wanted(batch), weights)
            return total.repeat(1, 1, 1)  # a copy, since FSDP warns of an output that is a view

        with forward_replaced(head, loss_as_logits):
            return objective.logits(model, batch).sum(), terms


def forward_kl(teacher_log_probabilities: Tensor, logits: Tensor) -> Tensor:
    """[positions]. A token that the teacher rules out adds nothing."""
    teacher = teacher_log_probabilities.clamp(min=RULED_OUT)
    return functional.kl_div(log_probabilities(logits), teacher, log_target=True, reduction="none").sum(-1)


def _trimmed(batch: Batch) -> Batch:
    length = int(batch.inputs["attention_mask"].sum(1).max())
    inputs = {name: tensor[:, :length] for name, tensor in batch.inputs.items()}
    return replace(batch, inputs=inputs, targets=batch.targets[:, :length], weights=batch.weights[:, :length])
