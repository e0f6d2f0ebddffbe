"""HAT: each task learns masks over the adapters' units, and later tasks cannot change what it claimed.

From Serrà et al. (arXiv 1801.01423), in the adapter form of Ke et al. Departures:

- A stored mask is binary, and protected weights are put back after every step. A zero gradient alone
  would not stop weight decay.
- Embeddings drawn from N(0, 1) hardly move in a short run, and so claim half of the free units every time.
  Here they have a rate of their own, and start with the claimed units on and `share` of the others.
- When the free units run out, the adapters are widened.
"""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune import progress
from keeptune.jobs.tasks.methods.base import TaskMethod
from keeptune.jobs.tasks.models.plugin import EMBEDDING_LIMIT, LARGEST_ARGUMENT
from keeptune.jobs.tasks.records import Mode
from keeptune.seeds import keyed_seed
from keeptune.train.method import MethodSettings

_SPREAD = 0.5  # of the first embeddings


class HATSettings(MethodSettings):
    sharpness: float = Field(400.0, ge=1)  # s_max
    sparsity: float = Field(0.75, ge=0)
    share: float = Field(0.05, gt=0, le=1)  # of the first width: the free units that a task starts with
    mask_rate: float = Field(10.0, ge=0)  # times the learning rate


class HAT(TaskMethod):
    name = "hat"
    Settings = HATSettings
    encoders: ClassVar[tuple[Mode, ...]] = ("adapter", "frozen")
    reliance = "The share of an earlier task's own hidden units that a task uses too."

    def design(self) -> dict[str, Any]:
        return {"masks": True}

    def protected_tasks(self) -> list[int]:
        return list(range(self.stage.task))

    def begin(self) -> None:
        self._plugins = self.model.plugins if self.model.design.masks else []
        if not self._plugins:
            return
        earlier, generator = list(range(self.stage.task)), torch.Generator()
        generator.manual_seed(keyed_seed(self.stage.seed, "masks"))
        first_width = int(self.memory.setdefault("width", torch.tensor(self.model.design.width)))
        wanted = max(1, round(self.settings.share * first_width))
        if min(int((~plugin.claimed(earlier)[0]).sum()) for plugin in self._plugins) < wanted:
            self._widen(max(wanted, first_width // 2))
        self._free = [tuple(~units for units in plugin.claimed(earlier)) for plugin in self._plugins]
        self._fixed: list[
            tuple[Tensor, Tensor, Tensor]
        ] = []  # a weight, where it is protected, and its values
        for plugin, (free, _) in zip(self._plugins, self._free, strict=True):
            order = torch.rand(len(free), generator=generator).to(free.device).masked_fill(~free, 2)
            on = ~free | (order.argsort().argsort() < wanted)
            for embedding, sign in (plugin.hidden[-1], on * 2 - 1), (plugin.output[-1], 1):
                sizes = _SPREAD * torch.randn(len(embedding), generator=generator).abs()
                embedding.data = sizes.to(free.device) * sign
            hidden, output = plugin.claimed(self.protected_tasks())
            weights = plugin.up.weight, plugin.up.bias, plugin.down.weight, plugin.down.bias
            for weight, where in zip(
                weights, (hidden[:, None], hidden, output[:, None] & hidden, output), strict=True
            ):
                self._fixed.append((weight, where, weight.detach().clone()))
        self._embeddings = [one[-1] for plugin in self._plugins for one in (plugin.hidden, plugin.output)]

    def _widen(self, units: int) -> None:
        progress.note(f"The free units have run out, so each plug-in gets {units:,} more.")
        for plugin in self._plugins:
            plugin.widen(units)
        self.model.design = self.model.design.model_copy(update={"width": self.model.design.width + units})
        self.model.open_newest()

    def choose_batch(self, step: int, batch: Any) -> Any:
        for plugin in self._plugins:
            plugin.sharpness = annealed(step, self.stage.steps_per_epoch, self.settings.sharpness)
        return batch

    def extra_losses(self, step: int, model: nn.Module) -> Any:
        if self._plugins:
            masks = torch.cat([mask for plugin in self._plugins for mask in plugin.soft_masks()])
            free = torch.cat([units for pair in self._free for units in pair])
            yield self.settings.sparsity * (masks * free).sum() / free.sum().clamp(min=1)

    def adjust_gradients(self, step: int, model: nn.Module, recompute: Any) -> None:
        if not self._plugins:
            return
        for weight, where, _ in self._fixed:
            if weight.grad is not None:
                weight.grad.masked_fill_(where, 0)
        for embedding in self._embeddings:
            embedding.grad *= compensation(
                embedding.detach(), self._plugins[0].sharpness, self.settings.sharpness
            )
            nn.utils.clip_grad_norm_(embedding, 1.0)
        self._before = [embedding.detach().clone() for embedding in self._embeddings]

    @torch.no_grad()
    def after_step(self, step: int, optimizer: Optimizer) -> None:
        if not self._plugins:
            return
        for weight, where, values in self._fixed:
            torch.where(where, values, weight, out=weight)
        for embedding, before in zip(self._embeddings, self._before, strict=True):
            embedding.copy_(
                before.lerp(embedding, self.settings.mask_rate).clamp(-EMBEDDING_LIMIT, EMBEDDING_LIMIT)
            )

    def draws_on(self) -> list[float]:
        def units(tasks: list[int]) -> Tensor:
            return torch.cat([plugin.claimed(tasks)[0] for plugin in self._plugins])

        used = units([self.stage.task])
        own = (units([task]) & ~units(list(range(task))) for task in range(self.stage.task))
        return [float((used & one).sum() / one.sum().clamp(min=1)) for one in own]


def annealed(step: int, steps_per_epoch: int, most: float) -> float:
    """From 1 / most to most within each epoch. An epoch of one step gets the most, as evaluation does."""
    gone = step % steps_per_epoch / (steps_per_epoch - 1) if steps_per_epoch > 1 else 1.0
    return 1 / most + (most - 1 / most) * gone


def compensation(embedding: Tensor, sharpness: float, most: float) -> Tensor:
    """Undoes what annealing does to the size of the embeddings' gradients."""
    steep = (sharpness * embedding).clamp(-LARGEST_ARGUMENT, LARGEST_ARGUMENT)
    return most / sharpness * (steep.cosh() + 1) / (embedding.cosh() + 1)
