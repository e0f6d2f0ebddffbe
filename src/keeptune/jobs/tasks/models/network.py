"""The task model: an encoder, its plug-ins, and a head for each task."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call

from keeptune.jobs.tasks.models.encoders import layer_norms, places
from keeptune.jobs.tasks.models.plugin import Plugin
from keeptune.jobs.tasks.records import Design

# A new head must move further than a whole encoder's rate would let it.
_HEAD_SCALE = {"adapter": 1.0, "frozen": 1.0, "full": 20.0}


class Body(nn.Module):
    """From tokens to one vector a row. On a frozen encoder, the only plug-in comes after it."""

    def __init__(self, encoder: Any, design: Design) -> None:
        super().__init__()
        self.encoder, self._design = encoder, design
        count = {"adapter": len(places(encoder)), "frozen": 1, "full": 0}[design.encoder]
        self.plugins: Any = nn.ModuleList(Plugin(encoder.config.hidden_size, design) for _ in range(count))

    def shared(self) -> dict[str, nn.Parameter]:
        """The weights that every task trains, but for the knowledge-sharing module's."""
        modules: list[nn.Module] = [layer for plugin in self.plugins for layer in (plugin.up, plugin.down)]
        if self._design.encoder == "full":
            modules += [part for name, part in self.encoder.named_children() if name != "pooler"]
        elif self._design.norms:
            modules += layer_norms(self.encoder)
        wanted = {weight for module in modules for weight in module.parameters()}
        return {name: weight for name, weight in self.named_parameters() if weight in wanted}

    def train(self, mode: bool = True) -> Self:
        """A frozen encoder has no dropout: on a CPU it would be a third of a step."""
        super().train(mode)
        self.encoder.train(mode and self._design.encoder == "full")
        return self

    def forward(self, inputs: dict[str, Tensor], task: int) -> Tensor:
        real = inputs["attention_mask"].bool()
        with ExitStack() as hooks:
            if self._design.encoder == "adapter":
                for place, plugin in zip(places(self.encoder), self.plugins, strict=True):
                    hooks.enter_context(place.register_forward_hook(partial(_plug, plugin, task, real)))
            hidden = self.encoder(**inputs).last_hidden_state
        # The mean, since only some of these encoders have a trained pooler.
        pooled = (hidden * real[..., None]).sum(1, keepdim=True) / real.sum(1)[
            :, None, None
        ]  # [rows, 1, width]
        return (self.plugins[0](pooled, task, real[:, :1]) if self._design.encoder == "frozen" else pooled)[
            :, 0
        ]


def _plug(plugin: Plugin, task: int, real: Tensor, _: nn.Module, __: object, output: Tensor) -> Tensor:
    return plugin(output, task, real)


class Blend(nn.Module):
    """CAT's attention from a task to the features of the earlier tasks that are like it."""

    similar: Tensor

    def __init__(self, width: int, earlier: int) -> None:
        super().__init__()
        self.query, self.value = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width, width))
        self.register_buffer("similar", torch.zeros(earlier, dtype=torch.bool))

    def forward(self, features: Tensor) -> Tensor:
        """From [rows, sources, width]."""
        shares = (features @ self.query / len(self.query) ** 0.5).softmax(1)
        return (shares[..., None] * features).sum(1) @ self.value


class TaskModel(nn.Module):
    def __init__(self, encoder: Any, design: Design) -> None:
        super().__init__()
        self.design, self.body = design, Body(encoder, design)
        self.heads: Any = nn.ModuleList()
        self.blends: Any = nn.ModuleList()
        self.copies: Any = (
            nn.ModuleList()
        )  # under `separate`, the shared weights as each earlier task left them
        self.dropout = nn.Dropout(0.1)
        self.labels: list[list[str]] = []

    @property
    def plugins(self) -> list[Plugin]:
        return list(self.body.plugins)

    @property
    def device(self) -> torch.device:
        return self.body.encoder.device

    def add_task(self, labels: Sequence[str], warm_head: bool = False) -> None:
        """Afterwards only what the new task trains requires a gradient."""
        width, device = self.body.encoder.config.hidden_size, self.device
        if self.design.separate and self.heads:
            self.copies.append(
                nn.ParameterList(weight.detach().clone() for weight in self.body.shared().values())
            )
        head = nn.Linear(width, len(labels)).requires_grad_(False)
        head.weight.zero_()
        head.bias.zero_()
        for old, names in zip(self.heads, self.labels, strict=True) if warm_head else ():
            for label in set(labels) & set(names):  # the latest task with that label has the last word
                for new, known in zip(head.parameters(), old.parameters(), strict=True):
                    new[labels.index(label)] = known[names.index(label)].detach().cpu()
        if self.design.attends:
            self.blends.append(Blend(width, len(self.heads)))
        self.heads.append(head)
        self.labels.append(list(labels))
        for plugin in self.plugins:
            plugin.add_task()
        self.to(device)
        self.open_newest()

    def open_newest(self) -> None:
        self.requires_grad_(False)
        parts = [self.heads[-1], *self.blends[-1:], *self.body.shared().values()]
        for plugin in self.plugins:
            parts += [
                *(plugin.sharing.trained() if plugin.sharing else ()),
                *list(plugin.hidden)[-1:],
                *list(plugin.output)[-1:],
            ]
        for part in parts:
            part.requires_grad_(True)

    def features(self, inputs: dict[str, Tensor], task: int) -> Tensor:
        if task < len(self.copies):
            own = dict(zip(self.body.shared(), self.copies[task], strict=True))
            return functional_call(self.body, own, (inputs, task))
        return self.body(inputs, task)

    def forward(self, inputs: dict[str, Tensor], task: int) -> Tensor:
        features = self.features(inputs, task)
        if self.blends and (sources := self.blends[task].similar.nonzero()[:, 0].tolist()):
            features = features + self.blends[task](
                torch.stack([self.features(inputs, one) for one in sources], 1)
            )
        return _HEAD_SCALE[self.design.encoder] * self.heads[task](self.dropout(features))

    def stored_weights(self) -> dict[str, Tensor]:
        """All but those of the encoder that no task trains."""
        trained = {f"body.{name}" for name in self.body.shared()}
        return {
            name: tensor
            for name, tensor in self.state_dict().items()
            if name in trained or not name.startswith("body.encoder.")
        }

    def free(self) -> float | None:
        """The share of hidden units that no task has claimed."""
        if not self.design.masks:
            return None
        tasks = list(range(len(self.heads)))
        return 1 - float(torch.cat([plugin.claimed(tasks)[0] for plugin in self.plugins]).float().mean())
