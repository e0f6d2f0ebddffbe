"""Taking out of an update what only other text would feel.

Adam's steps, and an adapter's random start, change a layer along many inputs that the exercises hardly use.
That teaches nothing, and the anchor's few rows a step are slow to undo it. So each layer's update U is
replaced by the V that does the same on the exercises' inputs X, and least on other text's inputs Z:

    V = argmin ‖(V - U) Xᵀ‖² + weight · ‖V Zᵀ‖² = U - weight · U ZᵀZ (XᵀX + weight · ZᵀZ)⁻¹

This is RegMean (Jin et al., arXiv 2212.09849) between the trained model and the starting one. Under LoRA,
U is the factor A.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from keeptune import processes, progress
from keeptune.inputs.batch import Batch
from keeptune.methods.anchor.layers import add_products, linear_layers, own_outputs, own_parts, weight_of
from keeptune.models.objectives import TokenObjective

_RIDGE = 0.01  # of an input's median energy; where neither text has been seen to go, the update stays
_ROUNDING = 1e-5  # of an input's own energy: the sums of a few huge inputs are off by more than that ridge
_OF_FREE_MEMORY = 0.4


@torch.no_grad()
def regress(
    model: nn.Module,
    objective: TokenObjective,
    start: dict[str, Tensor],
    new: Batch,
    old: Batch,
    weight: float,
) -> None:
    """`start` has the starting weights, but for the A of a new adapter, all of which is update."""
    device = objective.placement.device
    head = model.get_output_embeddings()  # type: ignore[operator]
    # B reads only A's outputs, an expert reads too few of the tokens, and the head may be the embedding too.
    widths = {
        name: layer.width
        for name, layer in linear_layers(model).items()
        if ".lora_B." not in name and not layer.experts and layer.source is not head
    }
    sizes = {name: 4 * (width**2 + weight_of(model, name)[0].numel()) for name, width in widths.items()}
    groups = list(_groups(sizes, _OF_FREE_MEMORY * objective.placement.free_bytes()))
    new_parts, old_parts = (own_parts(objective, model, batch) for batch in (new, old))
    with progress.bar(
        "Removing what the documents do not need", len(groups) * len(new_parts + old_parts)
    ) as advance:
        for group in groups:
            moments = {name: torch.zeros(widths[name], widths[name], device=device) for name in group}
            add_products(model, objective, old_parts, moments, {}, advance)
            # [inputs, outputs]: what the update does to the other text.
            felt = {name: one.mul_(weight) @ _update(model, name, start).mT for name, one in moments.items()}
            add_products(model, objective, new_parts, moments, {}, advance)
            for name in group:
                both = processes.summed(moments.pop(name))
                energies = both.diagonal()
                usual = energies.where(energies > 0, torch.nan).nanmedian().nan_to_num(1.0)
                energies.mul_(1 + _ROUNDING).add_(_RIDGE * usual)
                with own_outputs(*weight_of(model, name), both) as trained:
                    trained -= torch.linalg.solve(both, processes.summed(felt.pop(name))).mT


def _update(model: nn.Module, name: str, start: dict[str, Tensor]) -> Tensor:
    """[outputs, inputs], or [experts, outputs, inputs]."""
    trained, transposed = weight_of(model, name)
    first = start.get(f"{name}.weight", start.get(name))
    update = trained if first is None else trained - first.to(trained)
    return update.mT if transposed else update


def _groups(sizes: dict[str, int], room: float) -> Iterator[list[str]]:
    """As many layers as fit, the last first, since changing a layer changes what the later ones read."""
    group: list[str] = []
    for name in reversed(sizes):
        if group and sum(sizes[one] for one in (*group, name)) > room:
            yield group
            group = []
        group.append(name)
    if group:
        yield group
