"""Weighing the loss by how hard a target or a row is, and scoring a batch without training on it."""

import math
from dataclasses import replace
from functools import cached_property

import torch
from pydantic import Field
from torch import Tensor, nn

from keeptune import processes, progress
from keeptune.inputs.batch import Batch
from keeptune.models.modes import evaluating
from keeptune.models.objectives import Objective, Prediction, local_micro_batches
from keeptune.train.method import Method, MethodSettings, Stage

_LEAST_MEDIAN = 1e-6  # a model that knows most rows by heart has a median of zero
_FORWARD_COST = 0.25  # of a scored token, in trained tokens


def target_losses(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """[rows, targets a row], with zero where a target has no weight."""
    losses = torch.zeros_like(batch.weights).reshape(len(batch), -1)
    # Splitting reorders the rows, and the windows of one document share an id.
    numbered = replace(batch, row_ids=torch.arange(len(batch)))
    with evaluating(model):
        for part, factor in local_micro_batches(objective, model, numbered):
            wanted = (part.weights != 0).reshape(len(part), -1)
            rows, positions = wanted.nonzero(as_tuple=True)
            places = part.row_ids[rows].to(losses.device), positions.to(losses.device)
            losses[places] += bool(factor) * objective.predict(model, part).losses.to(losses)
    return processes.summed(losses)


def row_losses(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """[rows]: the weighted mean over each row's targets, or zero if it has none."""
    weights = batch.weights.reshape(len(batch), -1)
    return (target_losses(model, objective, batch) * weights).sum(1) / weights.sum(1).clamp(min=1e-12)


def scoring_cost(stage: Stage) -> float:
    """Of one forward pass over a step's rows, in trained tokens."""
    if stage.language:
        return _FORWARD_COST * stage.language.tokens_per_step
    mask = stage.batches(0).inputs.get("attention_mask")
    return 0.0 if mask is None else _FORWARD_COST * int(mask.sum())


class EAFTSettings(MethodSettings):
    strength: float = Field(1.0, ge=0)
    top: int = Field(20, ge=2)


class EAFT(Method):
    """Entropy-adaptive fine-tuning: do not force a target on the model where it is sure of its answer.

        a target's loss is multiplied by (H / ln top) ** strength

    H is the entropy of the model's own `top` likeliest answers, renormalised, and no gradient flows through
    it. From arXiv 2601.02151. The logged loss is the weighted one. Departures:

    - They divide by 3, which is ln 20 rounded. A classifier with fewer labels than `top` uses its own number.
    - `strength` is 1 in their rule.
    """

    name = "eaft"
    Settings = EAFTSettings
    shardable = True
    sweep = ({"strength": 1.0}, {"strength": 2.0}, {"strength": 0.5})
    zero_strength = {"strength": 0.0}

    def scale_losses(self, step: int, batch: Batch, prediction: Prediction) -> Tensor:
        logits = prediction.logits.detach()
        top = min(self.settings.top, logits.shape[-1])
        entropy = torch.special.entr(logits.topk(top).values.softmax(-1)).sum(-1)  # [targets]
        return prediction.losses * (entropy / math.log(top)) ** self.settings.strength


class FlowSettings(MethodSettings):
    temperature: float = Field(1.0, gt=0)  # in medians; lower favours easy rows more
    rows: int = Field(128, ge=1)  # to take the median over, if the run has so many


class Flow(Method):
    """FLOW: learn most from the rows that the starting model already finds easy.

        a row's loss is multiplied by exp(-ℓ₀ / τ)

    ℓ₀ is the starting model's mean loss on the row, and τ the median of ℓ₀ over the data. From Sanyal et al.
    (arXiv 2502.02797). The weights are not normalised within a batch, so a hard row counts for little even
    among hard rows, and the logged loss is the weighted one. Departures:

    - The median is that of the first `rows` rows of the shuffled data, and not of a pass over all of it.
    - `temperature` multiplies τ. Theirs is 1.
    """

    name = "flow"
    Settings = FlowSettings
    needs_reference = True
    conflicts = frozenset({"rho-1"})  # it drops tokens, and with them the row's loss would change
    shardable = True
    sweep = ({"temperature": 1.0}, {"temperature": 0.25})
    zero_strength = {"temperature": 1e30}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.reference
        self._stage, self._reference = stage, stage.reference
        self._batches = min(stage.steps, math.ceil(self.settings.rows / len(stage.batches(0))))
        return model

    def overhead(self) -> float:
        return (1 + self._batches / self._stage.steps) * scoring_cost(self._stage)

    def scale_losses(self, step: int, batch: Batch, prediction: Prediction) -> Tensor:
        losses = row_losses(self._reference, self._stage.objective, batch)
        weights = torch.exp(-losses / (self.settings.temperature * self._median))  # [rows]
        return prediction.losses * weights[batch.weights.nonzero()[:, 0]]

    @cached_property
    def _median(self) -> float:
        losses = []
        with progress.bar("Scoring rows for their median loss", self._batches) as advance:
            for step in range(self._batches):
                losses.append(row_losses(self._reference, self._stage.objective, self._stage.batches(step)))
                advance(1)
        return max(_LEAST_MEDIAN, float(torch.cat(losses)[: self.settings.rows].quantile(0.5)))
