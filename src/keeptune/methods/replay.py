"""Rehearsal: train on old text beside the new, with the ordinary loss.

    loss = task loss + strength * mean next-token loss on replayed text

Without `data`, the starting model writes the text, as in context-free synthetic replay (arXiv
2505.13811). With `strength` equal to `share`, a replayed token counts about as much as a new one. Here
the text is cut into crops, and not every sample begins at the start token (`samples.py`).
"""

from collections.abc import Iterator

from pydantic import Field
from torch import Tensor, nn

from keeptune.methods.old_text import UsesOldText
from keeptune.models.objectives import summed_loss
from keeptune.models.shares import shares
from keeptune.train.method import MethodSettings, Stage


class ReplaySettings(MethodSettings):
    strength: float = Field(0.25, ge=0)
    share: float = Field(0.25, gt=0)  # replayed tokens per token of new data
    data: str | None = None  # the user's old text, in place of samples


class Rehearsal(UsesOldText):
    name = "replay"
    Settings = ReplaySettings
    steerable = True
    shardable = True
    sweep = (
        {"strength": 0.25, "share": 0.25},
        {"strength": 1.0, "share": 1.0},
        {"strength": 1.0, "share": 0.25},
    )
    zero_strength = {"strength": 0.0}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        self._objective = stage.objective
        self._tokens = self.settings.share * self.language(stage).tokens_per_step
        self._replay = self.old_text(stage, self._tokens)
        return model

    def overhead(self) -> float:
        return self._tokens + self._replay.overhead() if self.settings.strength else 0.0

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        if not (strength := self.settings.strength * self.pressure):
            return
        batch = self._replay.batch(step)
        scale = strength / (float(batch.weights.sum()) or 1.0)
        for part, factor in shares(self._objective, model, batch):
            yield factor * scale * summed_loss(self._objective, model, part)
