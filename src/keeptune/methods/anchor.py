"""The default protection: stay close to the starting model on text that it writes itself.

    loss = task loss + strength * mean over replayed positions of KL(starting model || model)

The KL covers the whole vocabulary. The rule follows Marek et al. (arXiv 2605.26097), with three departures:

- Their samples all begin at the start token. Replay protects only the starts and lengths that it has,
  so here it is cut into crops that begin and end as real input does (`samples.py`).
- Gradients are damped along the directions that the samples depend on most (`damping.py`).
- The finished update is shortened as far as the new data allows (`trimming.py`).
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean
from typing import ClassVar

from pydantic import Field
from torch import Tensor, nn

from keeptune import processes, progress
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import document
from keeptune.methods.damping import PASSES, damp, fit_damping
from keeptune.methods.divergence import kl_losses
from keeptune.methods.old_text import UsesOldText
from keeptune.methods.trimming import least_learned_batches, starting_weights, trim, weighed
from keeptune.models.modes import evaluating
from keeptune.models.objectives import TokenObjective
from keeptune.seeds import keyed_seed
from keeptune.train.method import MethodSettings, Stage

_FEWEST_TO_FIT_DAMPING, _MOST_TO_FIT_DAMPING = 768, 3072  # tokens; between them, half of all replayed
_DRAWS_FOR_DRIFT = 1, 2


class AnchorSettings(MethodSettings):
    strength: float = Field(1.0, ge=0)
    share: float = Field(0.25, gt=0)  # replayed tokens per token of new data
    min_tokens: int = Field(192, ge=8)  # a step: with fewer, the KL's own noise does harm
    # Steps from one replay to the next. Stored studies and checkpoints know a method by its written
    # settings, and some have no such key, so the default is not written.
    every: int = Field(1, ge=1, exclude_if=lambda steps: steps == 1)
    directions: int = Field(64, ge=0)  # damped in each layer; 0 leaves the KL alone
    trim: float = Field(0.015, ge=0, lt=1)  # the share of learning that it may always cost; 0 turns it off
    data: str | None = None  # the user's old text, in place of samples


class Anchor(UsesOldText):
    name = "anchor"
    Settings: ClassVar[type[AnchorSettings]] = AnchorSettings
    steerable = True
    shardable = True
    sweep = ({}, {"strength": 4.0}, {"strength": 0.25})
    zero_strength = {"strength": 0.0}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.language and stage.reference
        assert isinstance(stage.objective, TokenObjective)
        self._reference, self._objective = stage.reference, stage.objective
        self._tokens = max(
            self.settings.min_tokens, round(self.settings.share * stage.language.tokens_per_step)
        )
        self._stage = stage
        self._start = starting_weights(model, stage.reference)
        self._damping: dict[str, Tensor] = {}
        self._every = min(self.settings.every, stage.steps) or 1
        self._replays = stage.steps // self._every
        half = self._replays * self._tokens // 2
        self._fitting = min(max(half, _FEWEST_TO_FIT_DAMPING), _MOST_TO_FIT_DAMPING)
        self._replay = self.old_text(replace(stage, steps=self._replays), self._tokens)
        return model

    def overhead(self) -> float:
        # The starting model's forward pass adds a quarter to the cost of training on a token.
        fitting = 0.25 * PASSES * self._fitting / self._stage.steps if self.settings.directions else 0
        replaying = (1.25 * self._tokens + self._replay.overhead()) / self._every
        return replaying + fitting if self.settings.strength else 0.0

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        if self.settings.strength and (step + 1) % self._every == 0:
            weight = self._every * self.pressure * self.settings.strength
            yield from self._divergence(model, self._crops(step), weight)

    def _crops(self, step: int, draw: int = 0) -> Batch:
        # The steps after the last replay share its samples.
        return self._replay.batch(min(step // self._every, self._replays - 1), draw)

    def _divergence(self, model: nn.Module, crops: Batch, weight: float) -> Iterator[Tensor]:
        # The KL needs no next token, so a crop's last position counts too.
        batch = self._objective.everywhere(crops)
        return kl_losses(self._objective, model, self._reference, batch, weight / float(batch.weights.sum()))

    def adjust_gradients(self, step: int, model: nn.Module, recompute: Callable[[], object]) -> None:
        if step == 0 and self.settings.strength and self.settings.directions:
            # The weights are still those of the starting model.
            drawn = [self._crops(step, draw) for draw in range(math.ceil(self._fitting / self._tokens))]
            # As one batch, they fill the micro-batches.
            batch = collate([document(one.tokens_of(row)) for one in drawn for row in range(len(one))])
            seed = keyed_seed(self._stage.seed, "damping")
            self._damping = fit_damping(model, self._objective, batch, self.settings.directions, seed)
        damp(model, self._damping)

    def end_stage(self, model: nn.Module) -> None:
        if not (self.settings.strength and self.settings.trim):
            return
        # With room left in a budget, learning is given away only where that buys back more drift.
        tolerance = self.settings.trim * min(self.pressure, 1.0) ** 2
        batches = weighed(least_learned_batches(self._stage), self._stage, model)
        share = trim(
            model, self._start, self._reference, self._objective, batches, tolerance, self._drift_left(model)
        )
        progress.note(f"The new data needs {share:.0%} of the update; the rest is given back.")

    def _drift_left(self, model: nn.Module) -> float:
        """The KL on new crops of the last samples, times its weight in the loss, which is capped at 1."""
        weight = min(self.pressure * self.settings.strength, 1.0) / len(_DRAWS_FOR_DRIFT)
        with evaluating(model):
            crops = (self._crops(self._stage.steps - 1, draw) for draw in _DRAWS_FOR_DRIFT)
            own = sum(float(loss) for batch in crops for loss in self._divergence(model, batch, weight))
        return fmean(processes.gathered(own))

    def state(self) -> dict[str, Tensor]:
        return self._damping

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._damping = state
