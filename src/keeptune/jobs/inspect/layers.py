"""Layer by layer, what differs between a model and the one that it was trained into.

Where the update is stored is found by ablation: the loss of the tuned model with one part reverted.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate
from keeptune.jobs.inspect.activations import compare_activations
from keeptune.jobs.inspect.records import Figures, Inspection, MatrixUpdate
from keeptune.jobs.inspect.weights import (
    blocks_of,
    entropy,
    half_precision,
    matrices_of,
    matrix_updates,
    relative_norm,
)
from keeptune.measure.probes import Probe
from keeptune.models.modes import shared_copy
from keeptune.models.objectives import TokenObjective

_SEQUENCES_PER_BATCH = 256
_MISSING = {
    "cka": "CKA is missing for {}: there are too few tokens, or no hidden state for each.",
    "attention_shift": "Attention figures are missing for {}: there are no attention weights to read.",
    "knowledge_entropy_after": "Knowledge entropy is missing for {}: there is no single MLP to read.",
}


@dataclass(frozen=True)
class _Reverts:
    """In nats per scored token."""

    loss_before: float
    loss_after: float
    layers: list[float]  # the rise over `loss_after` with each block reverted
    outside: float  # and with everything but the blocks reverted


@torch.no_grad()
def inspect_pair(before: Any, after: Any, objective: TokenObjective, probe: Probe) -> Inspection:
    """Both are causal language models of one shape, without adapters. They are left as they are."""
    _require_comparable(before, after)
    before, after = _eager_copy(before), _eager_copy(after)
    objective = replace(objective, packs=False)  # attention is read row by row
    batches = _micro_batches(probe, objective)
    pairs = list(zip(blocks_of(before), blocks_of(after), strict=True))

    with progress.bar("Comparing activations", len(batches)) as advance:
        activations = compare_activations(before, after, batches, objective.placement, advance)
    with progress.bar("Reverting layers", len(batches)) as advance:
        reverts = _revert_layers(before, after, objective, batches, advance)
    matrices: list[MatrixUpdate] = []
    layers = []
    with progress.bar("Decomposing updates", len(pairs)) as advance:
        for layer, (old, new) in enumerate(pairs):
            updates = matrix_updates(layer, old, new)
            matrices += updates
            figures = {
                "revert_loss": reverts.layers[layer],
                "update_norm": relative_norm(_weight_pairs(old, new)),
            }
            layers.append(_finite(figures | _ranks(updates) | activations[layer]))
            advance(1)

    weights = _weight_pairs(before, after)
    inside = set(blocks_of(after).parameters())
    outside = {
        "revert_loss": reverts.outside,
        "update_norm": relative_norm((old, new) for old, new in weights if new not in inside),
    }
    losses = _finite({"before": reverts.loss_before, "after": reverts.loss_after})
    return Inspection(
        layers=layers,
        summary=_finite(_summary(layers, matrices, relative_norm(weights))),
        outside=_finite(outside),
        matrices=matrices,
        loss_before=losses["before"],
        loss_after=losses["after"],
        notes=_notes(layers, matrices, blocks_of(after)),
    )


def _require_comparable(before: nn.Module, after: nn.Module) -> None:
    old, new = ({name: list(w.shape) for name, w in model.state_dict().items()} for model in (before, after))
    if differing := [name for name in old | new if old.get(name) != new.get(name)]:
        name = differing[0]
        raise InputError(
            f"The two models differ in shape: {name} is {old.get(name, 'absent')} before and "
            f"{new.get(name, 'absent')} after. Give the model that the second was tuned from; if tokens were "
            "added, call resize_token_embeddings on it first. `keeptune check` needs no equal shapes."
        )
    for side, model in ("before", before), ("after", after):
        if broken := next((name for name, w in model.named_parameters() if not w.isfinite().all()), None):
            raise InputError(
                f"The weights of the model {side} are not finite ({broken}). Give an earlier checkpoint."
            )


def _eager_copy(model: Any) -> Any:
    copied = shared_copy(model).eval()
    # `set_attn_implementation` only warns for the older families, which read this as well.
    copied.config._attn_implementation = "eager"
    return copied


def _micro_batches(probe: Probe, objective: TokenObjective) -> list[Batch]:
    sequences = [part for item in probe.items for part in item.parts]
    batches = []
    for first in range(0, len(sequences), _SEQUENCES_PER_BATCH):
        group = sequences[first : first + _SEQUENCES_PER_BATCH]
        batches += objective.split(collate(group, range(first, first + len(group))))
    return batches


def _weight_pairs(before: nn.Module, after: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """By name, since merging an adapter can untie a head. A tied weight counts once."""
    return [(before.get_parameter(name), weight) for name, weight in after.named_parameters()]


def _ranks(updates: Sequence[MatrixUpdate]) -> Figures:
    return {
        "effective_rank": fmean(update.effective_rank for update in updates) if updates else None,
        "stable_rank": fmean(update.stable_rank for update in updates) if updates else None,
        "intruders": sum(update.intruders for update in updates),
    }


def _summary(layers: list[Figures], matrices: list[MatrixUpdate], update_norm: float | None) -> Figures:
    def over_layers(name: str, combine: Callable[[list[float]], float] = fmean) -> float | None:
        values = [value for layer in layers if (value := layer[name]) is not None]
        return combine(values) if values else None

    ranks = _ranks(matrices)
    return {
        "cka": over_layers("cka"),
        "activation_shift": over_layers("activation_shift"),
        "attention_entropy": over_layers("attention_entropy_after"),
        "attention_shift": over_layers("attention_shift"),
        "knowledge_entropy": over_layers("knowledge_entropy_after", sum),  # a sum, as its authors define it
        "update_norm": update_norm,
        "effective_rank": ranks["effective_rank"],
        "intruders": ranks["intruders"],
        "storage_spread": over_layers("revert_loss", _spread),
        "update_spread": over_layers("update_norm", _spread),
    }


def _spread(amounts: list[float]) -> float:
    """From 1/layers to 1. A layer whose revert lowers the loss stores nothing."""
    return math.exp(entropy(torch.tensor(amounts, dtype=torch.float64).clamp(min=0))) / len(amounts)


def _finite(figures: Figures) -> Figures:
    return {
        name: value if value is not None and math.isfinite(value) else None for name, value in figures.items()
    }


def _notes(layers: list[Figures], matrices: list[MatrixUpdate], blocks: nn.ModuleList) -> list[str]:
    notes = []
    for name, note in _MISSING.items():
        if missing := sum(layer[name] is None for layer in layers):
            share = "every layer" if missing == len(layers) else f"{missing} of {len(layers)} layers"
            notes.append(note.format(share))
    if any(weight.ndim == 3 and "expert" in name for name, weight in blocks.named_parameters()):
        notes.append("The experts count towards the update's size, but not its rank or intruder dimensions.")
    if dtype := half_precision([matrices_of(blocks[update.layer])[update.name] for update in matrices]):
        notes.append(
            f"The tuned weights were rounded to {dtype}. That adds noise of full rank to the update, so its "
            "effective rank may be too high; the stable rank suffers less. The adapter or a float32 export "
            "avoids this."
        )
    return notes


def _revert_layers(
    before: Any,
    after: Any,
    objective: TokenObjective,
    batches: Sequence[Batch],
    advance: Callable[[int], None],
) -> _Reverts:
    """It moves blocks between the two models for a while, so give it copies."""
    old, new = blocks_of(before), blocks_of(after)
    changed = [layer for layer in range(len(new)) if not _same(old[layer], new[layer])]
    rises = [0.0] * len(new)
    total_before = total_after = outside = 0.0
    tokens = 0
    replays: bool | None = None

    for batch in batches:
        losses = partial(_losses, objective=objective, batch=batch)
        with _recording(new) as outputs:
            tuned = losses(after)
        if replays is None:
            replays = _replay_is_exact(after, outputs, losses, tuned)
        for layer in changed:
            # The blocks below the reverted one repeat their recorded outputs, which saves half the work.
            with _replaying(new, outputs[:layer] if replays else []), _swapped(new, {layer: old[layer]}):
                rises[layer] += float((losses(after) - tuned).sum())
        with _swapped(old, dict(enumerate(new))):
            outside += float((losses(before) - tuned).sum())
        total_before += float(losses(before).sum())
        total_after += float(tuned.sum())
        tokens += len(tuned)
        advance(1)
    return _Reverts(
        total_before / tokens, total_after / tokens, [rise / tokens for rise in rises], outside / tokens
    )


def _losses(model: Any, objective: TokenObjective, batch: Batch) -> Tensor:
    return objective.predict(model, batch).losses.cpu().double()


def _same(first: nn.Module, second: nn.Module) -> bool:
    others = second.state_dict()
    return all(torch.equal(tensor, others[name]) for name, tensor in first.state_dict().items())


def _replay_is_exact(model: Any, outputs: list[Any], losses: Callable[[Any], Tensor], plain: Tensor) -> bool:
    """It is not where a block runs twice, or hands on more than its hidden states."""
    blocks = blocks_of(model)
    if len(outputs) != len(blocks):
        return False
    try:
        for cut in {len(blocks) // 2, len(blocks) - 1}:
            with _replaying(blocks, outputs[:cut]):
                if not torch.allclose(losses(model), plain, rtol=0, atol=1e-5):
                    return False
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError):
        return False
    return True


def _hidden_states(output: Any) -> Any:
    """A copy of a block's output, in its form, without the attention weights that some families add."""
    return output.clone() if isinstance(output, Tensor) else (output[0].clone(), *[None] * (len(output) - 1))


@contextmanager
def _recording(blocks: nn.ModuleList) -> Iterator[list[Any]]:
    outputs: list[Any] = []
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(
                block.register_forward_hook(lambda _, __, output: outputs.append(_hidden_states(output)))
            )
        yield outputs


@contextmanager
def _replaying(blocks: nn.ModuleList, outputs: list[Any]) -> Iterator[None]:
    """The first blocks return `outputs` and compute nothing."""
    forwards = {block: block.forward for block in blocks}
    for block, output in zip(blocks, outputs, strict=False):
        block.forward = lambda *_, _output=output, **__: _hidden_states(_output)
    try:
        yield
    finally:
        for block, forward in forwards.items():
            block.forward = forward


@contextmanager
def _swapped(blocks: nn.ModuleList, others: Mapping[int, nn.Module]) -> Iterator[None]:
    own = {layer: blocks[layer] for layer in others}
    for layer, block in others.items():
        blocks[layer] = block
    try:
        yield
    finally:
        for layer, block in own.items():
            blocks[layer] = block
