"""Weight averaging: train plainly, then go only part of the way from the starting weights.

    θ ← θ₀ + alpha * (θ - θ₀)

This is WiSE-FT, from Wortsman et al. (arXiv 2109.01903). Under LoRA the adapter's product is scaled, so
the result is the average of the merged models.
"""

from pydantic import Field
from torch import nn

from keeptune.methods.updates import Update
from keeptune.train.method import Method, MethodSettings, Stage


class WeightAveragingSettings(MethodSettings):
    alpha: float = Field(0.5, ge=0, le=1)  # the share of the update that is kept


class WeightAveraging(Method):
    name = "weight-averaging"
    Settings = WeightAveragingSettings
    needs_reference = True
    shardable = True
    sweep = ({"alpha": 0.7}, {"alpha": 0.5}, {"alpha": 0.3})
    zero_strength = {"alpha": 1.0}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.reference
        self._update = Update(model, stage.reference)
        return model

    def end_stage(self, model: nn.Module) -> None:
        names = [*self._update.dense, *self._update.low_rank]
        self._update.scale(dict.fromkeys(names, self.settings.alpha))
