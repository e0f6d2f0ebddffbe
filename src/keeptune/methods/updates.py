"""How far training has moved the weights that the model computes with, and moving them back.

Under LoRA that is the product s·BA, and not the distance that A and B have gone: halving both
quarters the update, and A may wander freely while B is zero.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from peft.tuners import lora
from torch import Tensor, nn

from keeptune.models.adapters import changing_weights, takes_merges, trained_share
from keeptune.models.sharding import whole

# A rough figure for reading and writing every weight once, in trained tokens.
_PASS_COST = 10.0
LEAST_SHARE = 0.3  # of an update, that is kept when it is shortened


def starting_weights(model: nn.Module, reference: nn.Module) -> dict[str, Tensor]:
    """The reference already holds them, except for an adapter's own, which are small."""
    known = dict(reference.named_parameters(remove_duplicate=False))
    weights = changing_weights(model)
    if merged := [name for name, weight in weights.items() if takes_merges(weight)]:
        # Each restart draws another A. The update is then what was merged and s·BA, so scaling B is enough.
        weights = {name: weight for name, weight in weights.items() if ".lora_A." not in name}
        for name in merged:
            known[name] = known[name.removeprefix("base_model.model.").replace(".base_layer", "")]
    # The reference's own parameters, so that offloading it leaves no copy here.
    return {
        name: known[name] if name in known else weight.detach().clone() for name, weight in weights.items()
    }


def line_start(model: nn.Module, reference: nn.Module) -> dict[str, Tensor]:
    """For an `Interpolation`. Where an adapter's B starts at zero, scaling B alone scales its update."""
    start = starting_weights(model, reference)
    return {name: weight for name, weight in start.items() if not is_unused_factor(model, name)}


def is_unused_factor(model: nn.Module, name: str) -> bool:
    """Whether the weight is an adapter's A whose B is zero, so that changing it changes no output."""
    return ".lora_A." in name and not whole(model.get_parameter(name.replace(".lora_A.", ".lora_B."))).any()


class Interpolation:
    """Moves the trained weights back along the straight line to `start`, in place."""

    def __init__(self, model: nn.Module, start: dict[str, Tensor]) -> None:
        self._model, self._start = model, start
        self.share = 1.0

    @torch.no_grad()
    def move_to(self, share: float) -> None:
        for name, weight in self._start.items():
            trained = self._model.get_parameter(name)
            trained.lerp_(weight.to(trained), 1 - share / self.share)
        self.share = share


@dataclass(frozen=True)
class LowRank:
    """An update of `scaling · up @ down` to a frozen weight."""

    frozen: Tensor
    up: Tensor  # [outputs, rank]
    down: Tensor  # [rank, inputs]
    scaling: float
    transposed: bool  # `frozen` is [inputs, outputs]

    def squared_norm(self, by_output: Tensor | None = None, by_input: Tensor | None = None) -> Tensor:
        """Σ by_output[i] · by_input[j] · update[i, j]², from two [rank, rank] products."""
        up = self.up if by_output is None else self.up * by_output[:, None]
        down = self.down if by_input is None else self.down * by_input
        return self.scaling**2 * ((up.T @ self.up) * (down @ self.down.T)).sum()


class Update:
    """Make it before training. `dense` and `low_rank` are keyed by names of the model's parameters."""

    def __init__(self, model: nn.Module, reference: nn.Module) -> None:
        names = {id(weight): name for name, weight in model.named_parameters()}
        self.low_rank = {names[id(layer.up)]: layer for layer in _low_rank_layers(model)}
        factors = {names[id(one)] for layer in self.low_rank.values() for one in (layer.up, layer.down)}
        self._start = starting_weights(model, reference)
        self.dense = {name: model.get_parameter(name) for name in self._start if name not in factors}
        self.pass_cost = pass_cost(model)

    def differences(self) -> Iterator[tuple[str, Tensor]]:
        """Those of the dense weights, one at a time: together they are as large as the model."""
        for name, weight in self.dense.items():
            yield name, weight - self._start[name]

    def scale(self, factors: Mapping[str, float]) -> None:
        with torch.no_grad():
            for name, weight in self.dense.items():
                weight.lerp_(self._start[name].to(weight), 1 - factors[name])
            for name, layer in self.low_rank.items():
                layer.up.mul_(factors[name])


def pass_cost(model: nn.Module) -> float:
    """Of one elementwise operation on every trained weight, in trained tokens."""
    return _PASS_COST * trained_share(model)


def _low_rank_layers(model: nn.Module) -> Iterator[LowRank]:
    for layer in model.modules():
        if not isinstance(layer, lora.Linear):
            continue
        for adapter, up in layer.lora_B.items():
            # The product is the whole update only if it starts at zero. Other factors count as dense.
            if up.weight.requires_grad and not whole(up.weight).any():
                yield LowRank(
                    layer.get_base_layer().weight,
                    up.weight,
                    layer.lora_A[adapter].weight,
                    layer.scaling[adapter],
                    layer.fan_in_fan_out,
                )
