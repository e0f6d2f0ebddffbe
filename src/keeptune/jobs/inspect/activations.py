"""What each block of two models computes on the same tokens: hidden states, attention and neurons.

Padding is left out, and so is each row's first position, whose huge activations would drown the rest.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from keeptune.inputs.batch import Batch
from keeptune.jobs.inspect.records import Figures
from keeptune.jobs.inspect.weights import attentions_of, blocks_of, down_projection_of, entropy
from keeptune.models.placement import Placement
from keeptune.seeds import keyed_seed

# These two bound the memory, whatever the number and the length of the rows.
_CKA_TOKENS = 2048
_QUERIES_A_ROW = 128
_SIDES = "before", "after"
_CKA_MINIBATCH = 256
_FEWEST_CKA_TOKENS = 4  # the estimator divides by n - 3


@dataclass
class _Activations:
    """One block of one model on one micro-batch. A part that the block does not have stays None."""

    kept: Tensor  # [rows, positions]
    queries: Tensor  # the same, for attention
    states: Tensor | None = None  # [kept, width]
    attention: Tensor | None = None  # [queries, heads, positions]
    neurons: Tensor | None = None  # [neurons]: each row's mean absolute value, summed over the rows

    def on_block(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        states = output if isinstance(output, Tensor) else output[0]
        if states.shape[:2] == self.kept.shape:
            self.states = states[self.kept].flatten(1).float()

    def on_attention(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        weights = output[1] if isinstance(output, tuple) and len(output) > 1 else None
        if isinstance(weights, Tensor) and weights.shape[2:] == (self.kept.shape[1],) * 2:
            self.attention = weights.transpose(1, 2)[self.queries].float()

    def on_down_projection(self, _module: nn.Module, inputs: Any) -> None:
        if inputs[0].shape[:-1].numel() == self.kept.numel():  # some families flatten the rows first
            sizes = inputs[0].reshape(*self.kept.shape, -1).float().abs()
            shares = self.kept / self.kept.sum(1, keepdim=True)
            self.neurons = (sizes * shares[..., None]).sum((0, 1)).cpu().double()


class _Totals:
    """One block of both models, over the micro-batches so far."""

    def __init__(self, sample_size: int) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.peaks: dict[str, float] = {}
        self.neurons: dict[str, Tensor] = {}
        self.sample: dict[str, Tensor] = {}
        self.sample_size = sample_size

    def add(self, old: _Activations, new: _Activations, places: Tensor) -> None:
        if old.states is not None and new.states is not None:
            self._add_states(old.states, new.states, places)
        if old.attention is not None and new.attention is not None:
            self._add_attention(old.attention, new.attention, seen=old.queries.nonzero()[:, 1] + 1)
        for side, neurons in zip(_SIDES, (old.neurons, new.neurons), strict=True):
            if neurons is not None:
                self.neurons[side] = self.neurons.get(side, 0) + neurons

    def _add_states(self, old: Tensor, new: Tensor, places: Tensor) -> None:
        self.sums["tokens"] += len(old)
        self.sums["moved"] += float((new - old).square().mean(1).sum())
        self.sums["cosine"] += float(torch.cosine_similarity(old, new).sum())
        sampled = places < self.sample_size
        for side, states in zip(_SIDES, (old, new), strict=True):
            self.sums[f"square_{side}"] += float(states.square().mean(1).sum())
            self.peaks[side] = max(self.peaks.get(side, 0.0), float(states.abs().max()))
            if side not in self.sample:
                self.sample[side] = torch.zeros(self.sample_size, states.shape[1])
            self.sample[side][places[sampled]] = states.cpu()[sampled]

    def _add_attention(self, old: Tensor, new: Tensor, seen: Tensor) -> None:
        """`seen` is how many positions each query can attend to."""
        self.sums["queries"] += len(old)
        self.sums["shift"] += float((new - old).abs().sum(-1).mean(1).sum()) / 2
        for side, weights in zip(_SIDES, (old, new), strict=True):
            nats = torch.special.entr(weights).sum(-1).mean(1)  # [queries]
            self.sums[f"entropy_{side}"] += float(nats.sum())
            self.sums[f"evenness_{side}"] += float((nats / seen.log()).sum())
            self.sums[f"first_{side}"] += float(weights[..., 0].mean(1).sum())

    def figures(self) -> Figures:
        def ratio(part: str, whole: str, power: float = 1) -> float | None:
            return (self.sums[part] / self.sums[whole]) ** power if self.sums[whole] else None

        figures = {
            "cka": cka(self.sample["before"], self.sample["after"]) if self.sample else None,
            "activation_shift": ratio("moved", "square_before", 0.5),
            "activation_cosine": ratio("cosine", "tokens"),
            "attention_shift": ratio("shift", "queries"),
        }
        for side in _SIDES:
            figures |= {
                f"activation_rms_{side}": ratio(f"square_{side}", "tokens", 0.5),
                f"activation_peak_{side}": self.peaks.get(side),
                f"attention_entropy_{side}": ratio(f"entropy_{side}", "queries"),
                f"attention_evenness_{side}": ratio(f"evenness_{side}", "queries"),
                f"first_token_attention_{side}": ratio(f"first_{side}", "queries"),
                f"knowledge_entropy_{side}": entropy(self.neurons[side]) if side in self.neurons else None,
            }
        return figures


def compare_activations(
    before: Any, after: Any, batches: Sequence[Batch], placement: Placement, advance: Callable[[int], None]
) -> list[Figures]:
    """The figures of each block. Both models must use eager attention, or they give no weights."""
    lengths: dict[int, int] = {}
    for batch in batches:
        lengths |= zip(batch.row_ids.tolist(), batch.inputs["attention_mask"].sum(1).tolist(), strict=True)
    # Each token gets a place in one shuffle of the whole probe, so CKA's minibatches mix the documents.
    rows = sorted(lengths)
    counts = [lengths[row] - 1 for row in rows]
    shuffle = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(keyed_seed("cka")))
    places = dict(zip(rows, torch.split(shuffle, counts), strict=True))
    stride = math.ceil(max(counts) / _QUERIES_A_ROW)

    totals = [_Totals(min(_CKA_TOKENS, len(shuffle))) for _ in blocks_of(after)]
    for batch in batches:
        recorded = [_record(model, batch, stride, placement) for model in (before, after)]
        here = torch.cat([places[row] for row in batch.row_ids.tolist()])
        for total, old, new in zip(totals, *recorded, strict=True):
            total.add(old, new, here)
        advance(1)
    return [total.figures() for total in totals]


def _record(model: Any, batch: Batch, stride: int, placement: Placement) -> list[_Activations]:
    """Hooks, since `output_attentions` would hold every layer's whole attention at once."""
    mask = batch.inputs["attention_mask"].bool()
    positions = torch.arange(mask.shape[1], device=mask.device)
    kept = mask & (positions > 0)
    queries = kept & (positions % stride == 0)
    recorded = []
    with ExitStack() as hooks, placement.autocast():
        for block in blocks_of(model):
            activations = _Activations(kept, queries)
            hooks.enter_context(block.register_forward_hook(activations.on_block))
            for attention in attentions_of(block):
                hooks.enter_context(attention.register_forward_hook(activations.on_attention))
            if (down := down_projection_of(block)) is not None:
                hooks.enter_context(down.register_forward_pre_hook(activations.on_down_projection))
            recorded.append(activations)
        model.base_model(**batch.inputs, use_cache=False)
    return recorded


def cka(first: Tensor, second: Tensor) -> float | None:
    """Linear centred kernel alignment, from the unbiased estimator of HSIC, summed over minibatches.

    Each argument is [tokens, width], with the tokens in random order.
    """
    if len(first) < _FEWEST_CKA_TOKENS:
        return None
    parts = math.ceil(len(first) / _CKA_MINIBATCH)
    across = within_first = within_second = 0.0
    for x, y in zip(first.tensor_split(parts), second.tensor_split(parts), strict=True):
        one, other = _kernel(x), _kernel(y)
        across += _hsic(one, other)
        within_first += _hsic(one, one)
        within_second += _hsic(other, other)
    return across / math.sqrt(within_first * within_second) if min(within_first, within_second) > 0 else None


def _kernel(states: Tensor) -> Tensor:
    # The estimate does not depend on the mean, but a large one would cancel away its digits.
    centred = states.double() - states.double().mean(0)
    return (centred @ centred.T).fill_diagonal_(0)


def _hsic(one: Tensor, other: Tensor) -> float:
    n = len(one)
    totals = one.sum() * other.sum() / ((n - 1) * (n - 2))
    rows = 2 * one.sum(0) @ other.sum(0) / (n - 2)
    return float((one * other).sum() + totals - rows) / (n * (n - 3))
