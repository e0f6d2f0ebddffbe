"""CTR: HAT's masks keep old tasks, and routing between task capsules lets new ones draw on them.

From Ke et al. (arXiv 2112.02706); B-CL (arXiv 2112.03271) differs in its routing. The network is in
`models/tasks/`. Beside the departures of `hat.py`:

- Rows and tasks are never mixed, padding is left out, and gates are not random in evaluation.
- A capsule is made when its task arrives. Widths scale with the encoder's, and tokens are mean-pooled.
- The frozen encoder has no dropout.
- The last epoch is kept, not the best on dev rows. Only masks' gradients are clipped.
- The rate is 20 times as high, since runs are short. What old tasks also use keeps the published rate.
- B-CL's votes are cast a token at a time, so its weights are not tied to one length. Each of its tasks has
  its own expansion, in place of a masked one.
"""

from typing import Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import nn
from torch.optim import Optimizer

from keeptune.jobs.tasks.methods.hat import HAT, HATSettings
from keeptune.jobs.tasks.methods.likeness import sample
from keeptune.jobs.tasks.models.encoders import layer_norms
from keeptune.jobs.tasks.records import Mode, Routing
from keeptune.models.modes import evaluating

_ROWS_FOR_GATES = 64
_SHARED_RATE = 0.05
_RELIANCE = {
    "transfer": "How often the gate from an earlier task is open, over a task's rows and the plug-ins.",
    "dynamic": "The routing weight of an earlier task, over a task's rows and the plug-ins.",
}


class RoutingSettings(HATSettings):
    routing: Routing = "transfer"
    gate: bool = True

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if not self.gate and self.routing != "transfer":
            raise ValueError('only routing = "transfer" has a gate to turn off')
        return self


class CTRSettings(RoutingSettings):
    masks: bool = True
    norms: bool = True  # train the encoder's layer norms, which all tasks share
    # Times the learning rate, for what old tasks also use.
    shared_rate: float = Field(_SHARED_RATE, ge=0, le=1)

    @model_validator(mode="after")
    def _masks_are_not_tuned_in_vain(self) -> Self:
        for name, field in HATSettings.model_fields.items():
            if not self.masks and getattr(self, name) != field.default:
                raise ValueError(f"{name} is a setting of the masks, which are off")
        if self.routing == "none" and not self.norms and self.shared_rate != _SHARED_RATE:
            raise ValueError("shared_rate is that of the routing and the norms, which are off")
        return self


class BCLSettings(CTRSettings):
    routing: Routing = "dynamic"


class CTR(HAT):
    name = "ctr"
    Settings: ClassVar[Any] = CTRSettings
    encoders: ClassVar[tuple[Mode, ...]] = ("adapter",)

    def design(self) -> dict[str, Any]:
        return self.settings.model_dump(include={"routing", "masks", "gate", "norms"})

    def begin(self) -> None:
        super().begin()
        design = self.model.design
        self.reliance = _RELIANCE.get(design.routing, HAT.reliance if design.masks else "")
        parts: list[nn.Module] = []
        if self.stage.task and not design.strict:
            parts += layer_norms(self.model.body.encoder) if design.norms else []
            parts += [part for one in self.model.plugins if one.sharing for part in one.sharing.inherited()]
        self._shared = [weight for part in parts for weight in part.parameters()]

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        self._shared_before = [weight.detach().clone() for weight in self._shared]

    @torch.no_grad()
    def after_step(self, step: int, optimizer: Optimizer) -> None:
        super().after_step(step, optimizer)
        for weight, before in zip(self._shared, self._shared_before, strict=True):
            weight.lerp_(before, 1 - self.settings.shared_rate)

    def draws_on(self) -> list[float]:
        if self.model.design.routing == "none":
            return super().draws_on() if self.model.design.masks else []
        uses = []
        with evaluating(self.model):
            for part in sample(self.stage, _ROWS_FOR_GATES):
                self.stage.objective.logits(self.model, part)
                uses += [
                    one.sharing.use
                    for one in self.model.plugins
                    if one.sharing and one.sharing.use is not None
                ]
        return torch.cat(uses).float().mean(0)[:-1].tolist()


class BCL(CTR):
    name = "b-cl"
    Settings = BCLSettings


class StrictCTR(CTR):
    """Norms stay frozen, old capsules too, and each task has its own router. So no backward transfer."""

    name = "ctr-strict"
    Settings = RoutingSettings

    def design(self) -> dict[str, Any]:
        return super().design() | {"masks": True, "strict": True}
