"""Methods that hold the shared weights near where the last task left them, by a penalty or a projection."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune.jobs.tasks.methods.base import TaskMethod
from keeptune.jobs.tasks.records import Mode
from keeptune.methods.penalties import L2SP
from keeptune.models.modes import evaluating, without_dropout
from keeptune.train.method import MethodSettings

_SPREADS = "ucl_spreads"
_SPEED = 20.0  # ln σ is stored over this, so that it moves that many times as fast as a weight


class L2Settings(MethodSettings):
    strength: float = Field(1.0, ge=0)


class L2(TaskMethod):
    """L2-SP, started anew at each task but the first."""

    name = "l2"
    Settings = L2Settings

    def begin(self) -> None:
        self._penalty = L2SP(L2SP.Settings(strength=self.settings.strength if self.stage.task else 0.0))
        # A reference with no weights makes it keep copies of its own.
        self._penalty.prepare(self.model.body, replace(self.stage, reference=nn.Module()))

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        return self._penalty.extra_losses(step, self.model.body)


class EWCSettings(MethodSettings):
    strength: float = Field(1000.0, ge=0)
    rows: int = Field(64, ge=1)  # of each task, for its Fisher


class EWC(TaskMethod):
    """strength / 2 · Σ F (θ − θ_last)², with F summed over tasks (Schwarz et al., arXiv 1805.06370).

    F is the mean over rows of the squared gradient, for a label drawn from the model. The `ewc` of `tune`
    gets its F from old text before training; here a task's rows are gone by then, so it is taken after.
    """

    name = "ewc"
    Settings = EWCSettings

    def begin(self) -> None:
        self._weights = self.model.body.shared()
        self._start = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self.memory = {name: fisher.to(self.model.device) for name, fisher in self.memory.items()}

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        for name, fisher in self.memory.items():
            change = self._weights[name] - self._start[name]
            yield self.settings.strength / 2 * (fisher * change.square()).sum()

    def end_stage(self, model: nn.Module) -> None:
        rows, objective = self.stage.rows, self.stage.objective
        generator = torch.Generator().manual_seed(self.stage.seed)
        chosen = torch.randperm(len(rows), generator=generator)[: self.settings.rows].tolist()
        for row in chosen:
            with without_dropout(model):
                scores = objective.logits(model, objective.split(rows.select([row]))[0])[0].log_softmax(-1)
            label = int(torch.multinomial(scores.detach().exp().cpu(), 1, generator=generator))
            gradients = torch.autograd.grad(
                scores[label], list(self._weights.values()), materialize_grads=True
            )
            for name, gradient in zip(self._weights, gradients, strict=True):
                self.memory[name] = self.memory.get(name, 0) + gradient.square() / len(chosen)


class OWMSettings(MethodSettings):
    alpha: float = Field(0.1, gt=0)


class OWM(TaskMethod):
    """A layer may change only along the inputs that earlier tasks did not give it.

        ΔW ← ΔW · P,    P = α (C + α I)⁻¹

    C is the sum over earlier tasks of the inputs' second moment, and α is `alpha` times its mean eigenvalue.
    From Zeng et al. (arXiv 1810.01256). Departures:

    - P is solved for once a task, from every token. They update it recursively, from each batch's mean input.
    - The step that Adam took is projected, since Adam would turn a projected gradient back.
    - After the first task, shared weights that are not a linear layer's matrix stay fixed.
    """

    name = "owm"
    Settings = OWMSettings

    def begin(self) -> None:
        body, shared = self.model.body, self.model.body.shared()
        self._layers = {
            name: layer
            for name, layer in body.named_modules()
            if isinstance(layer, nn.Linear) and f"{name}.weight" in shared
        }
        self._projections = {
            name: projection(moment, self.settings.alpha).to(self.model.device)
            for name, moment in self.memory.items()
        }
        self._start = {name: self._layers[name].weight.detach().clone() for name in self.memory}
        for name, weight in shared.items() if self.memory else ():
            weight.requires_grad_(name.removesuffix(".weight") in self._layers)

    @torch.no_grad()
    def after_step(self, step: int, optimizer: Optimizer) -> None:
        for name, before in self._start.items():
            weight = self._layers[name].weight
            weight.copy_(before.addmm_(weight - before, self._projections[name]))

    def end_stage(self, model: nn.Module) -> None:
        sums: dict[str, Tensor] = {}
        counts = dict.fromkeys(self._layers, 0)

        def add(name: str, real: Tensor, _: nn.Module, arguments: Any) -> None:
            inputs = arguments[0].float()
            inputs = inputs[real[:, : inputs.shape[1]]]  # a plug-in after the encoder has one position
            sums[name], counts[name] = sums.get(name, 0) + inputs.T @ inputs, counts[name] + len(inputs)

        for part in self.stage.objective.split(self.stage.rows):
            real = part.inputs["attention_mask"].bool()
            with ExitStack() as hooks, evaluating(model):
                for name, layer in self._layers.items():
                    hooks.enter_context(layer.register_forward_pre_hook(partial(add, name, real)))
                self.stage.objective.logits(model, part)
        for name, total in sums.items():
            self.memory[name] = self.memory.get(name, 0) + total.float().cpu() / counts[name]


def projection(moment: Tensor, alpha: float) -> Tensor:
    floor = alpha * moment.diagonal().mean().clamp(min=1e-12)
    return floor * torch.linalg.inv(moment + floor * torch.eye(len(moment)))


class UCLSettings(MethodSettings):
    strength: float = Field(1.0, ge=0)
    beta: float = Field(0.03, ge=0)
    spread: float = Field(0.003, gt=0)  # σ₀


class UCL(TaskMethod):
    """Weights are Gaussian, with one spread σ for each unit, and those of a low-σ unit change least.

        strength · [½ ‖Λ ⊙ Δμ‖² + σ₀² ‖(μ′ / σ′)² ⊙ Δμ‖₁] + β/2 · mean[(σ/σ′)² − ln (σ/σ′)² + σ² − ln σ²]

    A prime marks the value after the last task, and Λᵢⱼ = σ₀ / min(σ′ of the unit that the weight feeds, σ′
    of the unit that it reads). From Ahn et al. (arXiv 1905.11614). Departures:

    - Only the adapters are Gaussian. Their biases are tied to their unit's σ.
    - The first task has no term in Δμ. The term in σ is a mean over units, so β need not follow their number.
    """

    name = "ucl"
    Settings = UCLSettings
    encoders: ClassVar[tuple[Mode, ...]] = ("adapter", "frozen")

    def begin(self) -> None:
        self._layers = [layer for plugin in self.model.plugins for layer in (plugin.up, plugin.down)]
        first = [torch.full((layer.out_features,), self.settings.spread) for layer in self._layers]
        self._last = [self.memory.get(str(at), one).to(self.model.device) for at, one in enumerate(first)]
        self._means = [(layer.weight.detach().clone(), layer.bias.detach().clone()) for layer in self._layers]
        self._logs = nn.ParameterList(spread.log() / _SPEED for spread in self._last)
        setattr(self.model, _SPREADS, self._logs)  # for the optimiser to find
        self._hooks = [
            layer.register_forward_hook(partial(self._sample, index))
            for index, layer in enumerate(self._layers)
        ]

    def _spread(self, index: int) -> Tensor:
        return (_SPEED * self._logs[index]).exp()

    def _sample(self, index: int, layer: Any, arguments: Any, output: Tensor) -> Tensor:
        if not layer.training:
            return output
        return output + self._spread(index) * (arguments[0] @ torch.randn_like(layer.weight).T)

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        first = self.settings.spread
        for index, layer in enumerate(self._layers):
            last, (mean, bias) = self._last[index], self._means[index]
            spread = self._spread(index)
            ratio = (spread / last).square()
            yield self.settings.beta / 2 * (ratio - ratio.log() + spread.square() - 2 * spread.log()).mean()
            if self.stage.task:
                read = self._last[index - 1] if index % 2 else None  # a second layer reads the first's units
                of_bias = ((layer.bias - bias) * first / last).square().sum() / 2
                of_weight = mean_penalty(layer.weight - mean, mean, last, read, first)
                yield self.settings.strength * (of_bias + of_weight)

    def end_stage(self, model: nn.Module) -> None:
        self.memory = {str(index): self._spread(index).detach().cpu() for index in range(len(self._layers))}
        for hook in self._hooks:
            hook.remove()
        delattr(self.model, _SPREADS)


def mean_penalty(change: Tensor, mean: Tensor, fed: Tensor, read: Tensor | None, first: float) -> Tensor:
    least = fed[:, None] if read is None else torch.minimum(fed[:, None], read)
    sparse = ((mean / fed[:, None]).square() * change).abs().sum()
    return (first / least * change).square().sum() / 2 + first**2 * sparse
