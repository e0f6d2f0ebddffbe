"""Layer by layer, what differs between a model and the one that it was trained into."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate
from keeptune.jobs.inspect.ablation import locate_storage
from keeptune.jobs.inspect.activations import compare_activations
from keeptune.jobs.inspect.anatomy import blocks_of, matrices_of
from keeptune.jobs.inspect.records import Figures, Inspection, MatrixUpdate
from keeptune.jobs.inspect.spectra import entropy, half_precision, matrix_updates, relative_norm
from keeptune.measure.probes import Probe
from keeptune.models.modes import twin
from keeptune.models.objectives import TokenObjective

_SEQUENCES_PER_BATCH = 256
_MISSING = {
    "cka": "CKA is missing for {}: there are too few tokens, or no hidden state for each.",
    "attention_shift": "Attention figures are missing for {}: there are no attention weights to read.",
    "knowledge_entropy_after": "Knowledge entropy is missing for {}: there is no single MLP to read.",
}


@torch.no_grad()
def inspect_pair(before: Any, after: Any, objective: TokenObjective, probe: Probe) -> Inspection:
    """Both are causal language models of one shape, without adapters. They are left as they are."""
    require_comparable(before, after)
    before, after = _eager_twin(before), _eager_twin(after)
    objective = replace(objective, packs=False)  # attention is read row by row
    batches = _micro_batches(probe, objective)
    pairs = list(zip(blocks_of(before), blocks_of(after), strict=True))

    with progress.bar("Comparing activations", len(batches)) as advance:
        activations = compare_activations(before, after, batches, objective.placement, advance)
    with progress.bar("Reverting layers", len(batches)) as advance:
        storage = locate_storage(before, after, objective, batches, advance)
    matrices: list[MatrixUpdate] = []
    layers = []
    with progress.bar("Decomposing updates", len(pairs)) as advance:
        for layer, (old, new) in enumerate(pairs):
            updates = matrix_updates(layer, old, new)
            matrices += updates
            figures = {
                "revert_loss": storage.layers[layer],
                "update_norm": relative_norm(_weight_pairs(old, new)),
            }
            layers.append(_finite(figures | _ranks(updates) | activations[layer]))
            advance(1)

    weights = _weight_pairs(before, after)
    inside = set(blocks_of(after).parameters())
    outside = {
        "revert_loss": storage.outside,
        "update_norm": relative_norm((old, new) for old, new in weights if new not in inside),
    }
    losses = _finite({"before": storage.loss_before, "after": storage.loss_after})
    return Inspection(
        layers=layers,
        summary=_finite(_summary(layers, matrices, relative_norm(weights))),
        outside=_finite(outside),
        matrices=matrices,
        loss_before=losses["before"],
        loss_after=losses["after"],
        notes=_notes(layers, matrices, blocks_of(after)),
    )


def require_comparable(before: nn.Module, after: nn.Module) -> None:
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


def _eager_twin(model: Any) -> Any:
    copied = twin(model).eval()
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
