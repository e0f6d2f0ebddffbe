"""Methods that protect old tasks with masks over the units of the plug-ins: HAT, CAT and the paper's CTR."""

from typing import Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune import progress
from keeptune.jobs.tasks.methods.base import TaskMethod, left_out_error, sample
from keeptune.jobs.tasks.network import layer_norms, tokens_of
from keeptune.jobs.tasks.plugin import EMBEDDING_LIMIT, LARGEST_ARGUMENT
from keeptune.jobs.tasks.records import Mode, Routing
from keeptune.models.modes import evaluating
from keeptune.seeds import keyed_seed
from keeptune.train.method import MethodSettings

_SPREAD = 0.5  # of the first embeddings
_ROWS_FOR_SIMILARITY = 512
_ROWS_FOR_GATES = 64
_SHARED_RATE = 0.05
_RELIANCE = {
    "transfer": "How often the gate from an earlier task is open, over a task's rows and the plug-ins.",
    "dynamic": "The routing weight of an earlier task, over a task's rows and the plug-ins.",
}


def annealed(step: int, steps_per_epoch: int, most: float) -> float:
    """From 1 / most to most within each epoch. An epoch of one step gets the most, as evaluation does."""
    gone = step % steps_per_epoch / (steps_per_epoch - 1) if steps_per_epoch > 1 else 1.0
    return 1 / most + (most - 1 / most) * gone


def compensation(embedding: Tensor, sharpness: float, most: float) -> Tensor:
    """Undoes what annealing does to the size of the embeddings' gradients."""
    steep = (sharpness * embedding).clamp(-LARGEST_ARGUMENT, LARGEST_ARGUMENT)
    return most / sharpness * (steep.cosh() + 1) / (embedding.cosh() + 1)


class HATSettings(MethodSettings):
    sharpness: float = Field(400.0, ge=1)  # s_max
    sparsity: float = Field(0.75, ge=0)
    share: float = Field(0.05, gt=0, le=1)  # of the first width: the free units that a task starts with
    mask_rate: float = Field(10.0, ge=0)  # times the learning rate


class HAT(TaskMethod):
    """Each task learns masks over the adapters' units, and later tasks cannot change what it claimed.

    From Serrà et al. (arXiv 1801.01423), in the adapter form of Ke et al. Departures:

    - A stored mask is binary, and protected weights are put back after every step. A zero gradient alone
      would not stop weight decay.
    - Embeddings drawn from N(0, 1) hardly move in a short run, and so claim half of the free units each time.
      Here they have their own learning rate, and start with the claimed units on and `share` of the others.
    - When the free units run out, the adapters are widened.
    """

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
        self._fixed: list[tuple[Tensor, Tensor, Tensor]] = []  # a weight, where it is protected, its values
        for plugin, (free, _) in zip(self._plugins, self._free, strict=True):
            order = torch.rand(len(free), generator=generator).to(free.device).masked_fill(~free, 2)
            on = ~free | (order.argsort().argsort() < wanted)
            for embedding, sign in (plugin.hidden[-1], on * 2 - 1), (plugin.output[-1], 1):
                sizes = _SPREAD * torch.randn(len(embedding), generator=generator).abs()
                embedding.data = sizes.to(free.device) * sign
            hidden, output = plugin.claimed(self.protected_tasks())
            weights = plugin.up.weight, plugin.up.bias, plugin.down.weight, plugin.down.bias
            protected = hidden[:, None], hidden, output[:, None] & hidden, output
            for weight, where in zip(weights, protected, strict=True):
                self._fixed.append((weight, where, weight.detach().clone()))
        self._embeddings = [one[-1] for plugin in self._plugins for one in (plugin.hidden, plugin.output)]

    def _widen(self, units: int) -> None:
        progress.note(f"The free units have run out, so each plug-in gets {units:,} more.")
        for plugin in self._plugins:
            plugin.widen(units)
        self.model.design = self.model.design.model_copy(update={"width": self.model.design.width + units})
        self.model.unfreeze_newest()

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
        sharpness = self._plugins[0].sharpness
        for embedding in self._embeddings:
            embedding.grad *= compensation(embedding.detach(), sharpness, self.settings.sharpness)
            nn.utils.clip_grad_norm_(embedding, 1.0)
        self._before = [embedding.detach().clone() for embedding in self._embeddings]

    @torch.no_grad()
    def after_step(self, step: int, optimizer: Optimizer) -> None:
        if not self._plugins:
            return
        for weight, where, values in self._fixed:
            torch.where(where, values, weight, out=weight)
        for embedding, before in zip(self._embeddings, self._before, strict=True):
            moved = before.lerp(embedding, self.settings.mask_rate)
            embedding.copy_(moved.clamp(-EMBEDDING_LIMIT, EMBEDDING_LIMIT))

    def draws_on(self) -> list[float]:
        def units(tasks: list[int]) -> Tensor:
            return torch.cat([plugin.claimed(tasks)[0] for plugin in self._plugins])

        used = units([self.stage.task])
        own = (units([task]) & ~units(list(range(task))) for task in range(self.stage.task))
        return [float((used & one).sum() / one.sum().clamp(min=1)) for one in own]


class CAT(HAT):
    """Protects the earlier tasks that are unlike the new one, and attends to those that are like it.

    From Ke, Liu and Huang (arXiv 2112.10017). A task is similar if a linear read-out of its features predicts
    the new labels better than one of the encoder's own. Departures:

    - They train both read-outs, and compare them on validation rows. Here both are ridge regressions,
      compared by their leave-one-out error.
    - The attention has one head, and its result is added to the task's features, not given a head of its own.
    """

    name = "cat"
    encoders: ClassVar[tuple[Mode, ...]] = ("frozen",)
    reliance = "1 where an earlier task was found to be similar, and is attended to."

    def design(self) -> dict[str, Any]:
        return {"masks": True, "attends": True}

    def begin(self) -> None:
        if self.stage.task:
            self.model.blends[-1].similar.copy_(self._similar_tasks())
        super().begin()

    def _similar_tasks(self) -> Tensor:
        parts, plugin = sample(self.stage, _ROWS_FOR_SIMILARITY), self.model.plugins[0]
        targets, inputs = torch.cat([part.targets for part in parts]), list[Tensor]()
        with evaluating(self.model):
            with plugin.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
                for part in parts:
                    self.model.features(tokens_of(part), 0)
            pooled = torch.cat(inputs)  # [rows, 1, width]: the encoder's own features
            features = [pooled, *(plugin(pooled, task, None) for task in range(self.stage.task))]
        own, *errors = (left_out_error(one[:, 0], targets) for one in features)
        return torch.tensor(errors) < own

    def protected_tasks(self) -> list[int]:
        return (~self.model.blends[-1].similar).nonzero()[:, 0].tolist()

    def draws_on(self) -> list[float]:
        return self.model.blends[-1].similar.float().tolist()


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


class PaperCTR(HAT):
    """HAT's masks keep old tasks, and routing between task capsules lets new ones draw on them.

    From Ke et al. (arXiv 2112.02706); B-CL (arXiv 2112.03271) differs in its routing. The network is in
    `plugin.py`. Beside HAT's departures:

    - Rows and tasks are never mixed, padding is left out, and gates are not random in evaluation.
    - A capsule is made when its task arrives. Widths scale with the encoder's, and tokens are mean-pooled.
    - The frozen encoder has no dropout.
    - The last epoch is kept, not the best on validation rows. Only the masks' gradients are clipped.
    - The learning rate is 20 times theirs, since runs are short. What old tasks also use keeps theirs.
    - B-CL's votes are cast a token at a time, so its weights are not tied to one length. Each of its tasks
      has its own expansion, in place of a masked one.
    """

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
        uses, modules = [], [plugin.sharing for plugin in self.model.plugins]
        with evaluating(self.model):
            for part in sample(self.stage, _ROWS_FOR_GATES):
                self.stage.objective.logits(self.model, part)
                uses += [one.use for one in modules if one and one.use is not None]
        return torch.cat(uses).float().mean(0)[:-1].tolist()


class BCL(PaperCTR):
    name = "b-cl"
    Settings = BCLSettings


class StrictCTR(PaperCTR):
    """Norms stay frozen, old capsules too, and each task has its own router. So no backward transfer."""

    name = "ctr-strict"
    Settings = RoutingSettings

    def design(self) -> dict[str, Any]:
        return super().design() | {"masks": True, "strict": True}
