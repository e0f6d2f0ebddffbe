"""A plug-in: an adapter, perhaps with task masks, and perhaps fed by CTR's knowledge-sharing module.

    plugin(x) = x + adapter(x + sharing(x))

That module has a capsule for each task, and routes from them to the task at hand. Its shapes use B rows,
T source tasks, L positions, and V = 3 transfer capsules of size 3. No sum, maximum or window reaches across
rows, or into padding.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from keeptune.jobs.tasks.records import Design

EMBEDDING_LIMIT = 6.0
LARGEST_ARGUMENT = 50.0  # of a mask's sigmoid, up to which HAT makes up for its flatness
_SHUT = LARGEST_ARGUMENT + 10  # a mask is closed here: its embedding's gradient has fallen by another e^10
_BLOCK = 32  # live units come in multiples of this, since oneDNN compiles a kernel for each new shape
_FIRST_OUTPUTS = 1e-3  # the scale of new output weights: small, but a ReLU at zero would pass no gradient

_SIZE = _CAPSULES = 3
_VOTES = _SIZE * _CAPSULES
_WINDOWS = 3, 4, 5
_FILTERS_PER_WIDTH = 100 / 768
_ROUNDS = 3


class Plugin(nn.Module):
    def __init__(self, width: int, design: Design) -> None:
        super().__init__()
        self.up, self.down = _layers(width, design.width)
        self.sharing = None if design.routing == "none" else Sharing(width, design)
        self._masked = design.masks
        # Each task's mask embeddings. A unit is the task's where its embedding is positive.
        self.hidden, self.output = nn.ParameterList(), nn.ParameterList()
        self.sharpness = 1.0

    def add_task(self) -> None:
        if self.sharing:
            self.sharing.add_task()
        if self._masked:
            self.hidden.append(torch.zeros(self.up.out_features))
            self.output.append(torch.zeros(self.down.out_features))

    def claimed(self, tasks: list[int]) -> tuple[Tensor, Tensor]:
        """The hidden and the output units that any of those tasks uses."""
        hidden, output = (
            torch.stack([torch.zeros_like(own[-1]), *(own[task] for task in tasks)]).gt(0).any(0)
            for own in (self.hidden, self.output)
        )
        return hidden, output

    def widen(self, units: int) -> None:
        """The new units are free, so no task's outputs change."""
        up, down = (layer.to(self.up.weight.device) for layer in _layers(self.up.in_features, units))
        self.up.weight = nn.Parameter(torch.cat([self.up.weight.data, up.weight.data]))
        self.up.bias = nn.Parameter(torch.cat([self.up.bias.data, up.bias.data]))
        self.down.weight = nn.Parameter(torch.cat([self.down.weight.data, down.weight.data], 1))
        self.up.out_features = self.down.in_features = len(self.up.bias)
        for task, embedding in enumerate(self.hidden):
            padded = functional.pad(embedding.data, (0, units), value=-EMBEDDING_LIMIT)
            self.hidden[task] = nn.Parameter(padded)

    def soft_masks(self) -> tuple[Tensor, Tensor]:
        """The newest task's, as they are in training."""
        return (self.sharpness * self.hidden[-1]).sigmoid(), (self.sharpness * self.output[-1]).sigmoid()

    def forward(self, hidden: Tensor, task: int, real: Tensor) -> Tensor:
        inputs = hidden + self.sharing(hidden, task, real) if self.sharing else hidden
        if not self._masked:
            return hidden + self.down(self.up(inputs).relu())
        if self.training and task == len(self.hidden) - 1:
            (inner, outer), units = self.soft_masks(), self._live_units()
        else:
            # Only the task's own units are computed, so the sums are the very same whatever is added later.
            inner, outer = self.hidden[task] > 0, self.output[task] > 0
            units = inner.nonzero()[:, 0]
        up = self.up.weight.index_select(0, units)
        down = self.down.weight.gather(1, units.expand(len(outer), -1)) * inner[units]
        active = functional.linear(inputs, up, self.up.bias[units]).relu()
        added = functional.linear(active, down, self.down.bias).relu()
        return hidden + outer.to(added.dtype) * added  # or bf16 would be widened

    def _live_units(self) -> Tensor:
        """All but those whose masks are shut so far that they pass nothing, and get no gradient."""
        embedding = self.hidden[-1].detach()
        live = int((self.sharpness * embedding > -_SHUT).sum())
        return embedding.topk(min(live + -live % _BLOCK, len(embedding))).indices.sort().values


def _layers(width: int, units: int) -> tuple[nn.Linear, nn.Linear]:
    up, down = nn.Linear(width, units), nn.Linear(units, width)
    nn.init.normal_(down.weight, std=_FIRST_OUTPUTS)
    nn.init.zeros_(down.bias)
    return up, down


def squash(vectors: Tensor) -> Tensor:
    squared = vectors.square().sum(-1, keepdim=True)
    return vectors * (squared + 1e-12).sqrt() / (1 + squared)


class Capsule(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.features = nn.Linear(width, _SIZE)
        self.votes = nn.Parameter(torch.randn(_SIZE, _VOTES))


class TransferRouter(nn.Module):
    """A similarity estimator weighs each source's votes, and a gate lets them through or blocks them."""

    def __init__(self, width: int, gated: bool) -> None:
        super().__init__()
        filters = max(4, round(_FILTERS_PER_WIDTH * width))
        self.summarise, self.compare = (
            nn.ModuleList(nn.Linear(_VOTES * size, filters) for size in _WINDOWS) for _ in range(2)
        )
        self.offset = nn.Linear(len(_WINDOWS) * filters, filters)
        self.weigh = nn.Linear(len(_WINDOWS) * filters, _VOTES)
        self.gate = nn.Linear(len(_WINDOWS) * filters, 2) if gated else None

    def forward(self, votes: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """From [B, T, L, V], with the task at hand last: the result [B, L, V], and the gates [B, T]."""
        lengths = real.sum(1)
        own = [
            _peaks([bank], votes[:, -1:], lengths, size - 2)
            for bank, size in zip(self.summarise, _WINDOWS, strict=True)
        ]
        offset = self.offset(torch.cat(own, -1).relu()).repeat(1, 1, len(_WINDOWS))
        # The offset is the same at every position, so it and the ReLU can wait until after the maximum.
        likeness = (_peaks(self.compare, votes, lengths, 0) + offset).relu()
        if self.gate is None:
            gates = torch.ones_like(likeness[..., 0])
        elif self.training:
            gates = functional.gumbel_softmax(self.gate(likeness), hard=True)[..., 0]
        else:
            gates = (self.gate(likeness).argmax(-1) == 0).to(votes.dtype)
        return (votes * (gates[..., None] * self.weigh(likeness))[:, :, None]).sum(1), gates


def _peaks(banks: Any, votes: Tensor, lengths: Tensor, before: int) -> Tensor:
    """[B, T, all filters]: each convolution's maximum over windows that start at, or `before`, a real token.

    Most of a step's cost for old tasks lies here. So the banks are one product, the narrower ones
    padded with zeros, and a window in the padding repeats the first one, which spares masking the results.
    """
    rows, sources, length, _ = votes.shape
    kernels = [bank.weight.unflatten(1, (_VOTES, -1)) for bank in banks]  # [filters, V, size]
    size, count = max(kernel.shape[-1] for kernel in kernels), length + before
    weight = torch.cat([functional.pad(kernel, (0, size - kernel.shape[-1])) for kernel in kernels])
    starts = torch.arange(count, device=votes.device)
    starts = starts * (starts < (lengths + before)[:, None])  # [B, count]
    padded = functional.pad(votes, (0, 0, before, size - 1)).flatten(-2)
    cells = (_VOTES * starts[..., None] + torch.arange(_VOTES * size, device=votes.device)).view(rows, 1, -1)
    windows = padded.gather(2, cells.expand(-1, sources, -1)).view(rows, sources, count, -1)
    found = functional.linear(windows, weight.transpose(1, 2).flatten(1)).permute(0, 3, 1, 2)
    # Pooling with the filters last in memory is vectorised, and `max` is not.
    peaks = functional.max_pool2d(found, (1, count))[..., 0].transpose(1, 2)
    return peaks + torch.cat([bank.bias for bank in banks])


class DynamicRouter(nn.Module):
    """B-CL's: sources that agree with the result gain weight, and none is ever blocked."""

    def forward(self, votes: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        rows, sources, length, _ = votes.shape
        # [B, T, capsules, L * size]. Padding holds zeros, which add nothing to a norm or an agreement.
        flat = votes.view(rows, sources, length, _CAPSULES, _SIZE).transpose(2, 3).flatten(-2)
        logits = flat.new_zeros(flat.shape[:-1])
        for _ in range(_ROUNDS):
            shares = logits.softmax(1)
            result = (shares[..., None] * flat).sum(1, keepdim=True)
            logits = logits + (flat * squash(result)).sum(-1)
        return result.view(rows, _CAPSULES, length, _SIZE).transpose(1, 2).flatten(-2), shares.mean(-1)


class Sharing(nn.Module):
    def __init__(self, width: int, design: Design) -> None:
        super().__init__()
        self._width, self._design = width, design
        self.capsules, self.routers, self.expansions = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        self.use: Tensor | None = None  # [B, T], of the latest pass

    def add_task(self) -> None:
        design, dynamic = self._design, self._design.routing == "dynamic"
        self.capsules.append(Capsule(self._width))
        if not self.routers:
            self.routers.append(DynamicRouter() if dynamic else TransferRouter(self._width, design.gate))
            self.expansions.append(nn.Linear(_VOTES, self._width, bias=False))
        elif design.strict or dynamic:
            self.routers.append(copy.deepcopy(self.routers[-1]))
            self.expansions.append(copy.deepcopy(self.expansions[-1]))

    def trained(self) -> list[nn.Module]:
        """The parts that the newest task trains."""
        capsules = self.capsules[-1] if self._design.strict else self.capsules
        return [capsules, self.routers[-1], self.expansions[-1]]

    def inherited(self) -> list[nn.Module]:
        """What the newest task uses, and an earlier one does too."""
        common = len(self.routers) < len(self.capsules)
        return [*list(self.capsules)[:-1], *([self.routers[-1], self.expansions[-1]] if common else [])]

    def forward(self, hidden: Tensor, task: int, real: Tensor) -> Tensor:
        capsules = list(self.capsules[: task + 1])
        weight, bias, votes = (
            torch.stack([capsule.get_parameter(name) for capsule in capsules])
            for name in ("features.weight", "features.bias", "votes")
        )
        features = functional.linear(hidden, weight.flatten(0, 1), bias.flatten()).unflatten(-1, (-1, _SIZE))
        cast = torch.einsum("bltc,tcv->btlv", squash(features) * real[:, :, None, None], votes)
        own = min(task, len(self.routers) - 1)
        result, use = self.routers[own](cast.contiguous(), real)
        self.use = use.detach()
        return self.expansions[own](result)
