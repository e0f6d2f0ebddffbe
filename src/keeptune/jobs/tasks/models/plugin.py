"""A plug-in: an adapter, perhaps with task masks, and perhaps fed by the knowledge-sharing module.

plugin(x) = x + adapter(x + sharing(x))
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from keeptune.jobs.tasks.models.sharing import Sharing
from keeptune.jobs.tasks.records import Design

EMBEDDING_LIMIT = 6.0
LARGEST_ARGUMENT = 50.0  # of a mask's sigmoid, up to which HAT makes up for its flatness
_SHUT = LARGEST_ARGUMENT + 10  # here an embedding's gradient has fallen by another e^10
_BLOCK = 32  # units: oneDNN compiles a kernel for each new shape
_FIRST_OUTPUTS = 1e-3  # the scale of new output weights: small, but a ReLU at zero would pass no gradient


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
        self.up.weight, self.up.bias, self.down.weight = (
            nn.Parameter(torch.cat([old.data, new.data], axis))
            for old, new, axis in (
                (self.up.weight, up.weight, 0),
                (self.up.bias, up.bias, 0),
                (self.down.weight, down.weight, 1),
            )
        )
        self.up.out_features = self.down.in_features = len(self.up.bias)
        for task, embedding in enumerate(self.hidden):
            self.hidden[task] = nn.Parameter(
                functional.pad(embedding.data, (0, units), value=-EMBEDDING_LIMIT)
            )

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
