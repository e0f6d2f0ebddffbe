"""FLOW: learn most from the rows that the starting model already finds easy.

    a row's loss is multiplied by exp(-ℓ₀ / τ)

ℓ₀ is the starting model's mean loss on the row, and τ the median of ℓ₀ over the data. From Sanyal et al.
(arXiv 2502.02797). The weights are not normalised within a batch, so a hard row counts for little even
among hard rows, and the logged loss is the weighted one. Departures:

- The median is that of the first `rows` rows of the shuffled data, and not of a pass over all of it.
- `temperature` multiplies τ. Theirs is 1.
"""

import math
from functools import cached_property

import torch
from pydantic import Field
from torch import Tensor, nn

from keeptune import progress
from keeptune.inputs.batch import Batch
from keeptune.methods.losses import row_losses, scoring_cost
from keeptune.models.objectives import Prediction
from keeptune.train.method import Method, MethodSettings, Stage

_LEAST_MEDIAN = 1e-6  # a model that knows most rows by heart has a median of zero


class FlowSettings(MethodSettings):
    temperature: float = Field(1.0, gt=0)  # in medians; lower favours easy rows more
    rows: int = Field(128, ge=1)  # to take the median over, if the run has so many


class Flow(Method):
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
