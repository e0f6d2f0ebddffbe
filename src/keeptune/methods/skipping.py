"""Skipping, for now, the rows that have been learned and never forgotten.

A row is settled once it has been right `streak` times running, with no forgetting event before. A settled
row is left out of its batch with the chance `skip`. When it is not, it counts 1 / (1 − skip) times, so that
the gradient is right on average, and it may turn out to be forgotten, which unsettles it for good. The last
`finish` of the run skips nothing. The reweighting is InfoBatch's (Qin et al., arXiv 2303.04947), which goes
by the loss.

Much of a small model's step costs the same however few its rows. So where the stage allows, what is left of
a batch waits until there is nearly a whole one, and the steps between are empty. The step that is taken makes
up for them: its learning rate is multiplied by the number of batches joined, or under Adam by the root.

A row of a language model is right only if all of its tokens are, so there it seldom skips any.
"""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import SGD, Optimizer

from keeptune import processes
from keeptune.inputs.batch import Batch
from keeptune.models.objectives import Prediction
from keeptune.seeds import keyed_seed
from keeptune.train.method import Method, MethodSettings, Stage

_FORGOTTEN = -1
_FULL_ENOUGH = 0.8  # of a batch; the last rows to join often take it past the whole
_MOST_MADE_UP = 5  # batches, by one step: the default seldom joins more, and SGD could diverge


class SkipSettings(MethodSettings):
    skip: float = Field(0.8, ge=0, lt=1)
    streak: int = Field(2, ge=1)
    finish: float = Field(0.1, ge=0, le=1)


class SkipUnforgettable(Method):
    name = "skip-unforgettable"
    Settings = SkipSettings
    conflicts = frozenset({"sam"})  # its second pass would count as another presentation
    goes_first = True  # the others then work on the rows that are left
    sweep = ({"skip": 0.8}, {"skip": 0.5})
    zero_strength = {"skip": 0.0}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        self._stage, self._streaks = stage, torch.zeros(1, dtype=torch.int32)  # by row id + 1
        self._seen: list[tuple[Tensor, Tensor]] = []  # this step's, by this process
        self._held, self._factors = torch.zeros(0, dtype=torch.long), torch.zeros(0)  # rows awaiting a step
        self._joined = 0  # batches since the last step that was taken
        return model

    def choose_batch(self, step: int, batch: Batch) -> Batch:
        slots, self._joined = batch.row_ids + 1, self._joined + 1
        if (lack := int(slots.max()) + 1 - len(self._streaks)) > 0:
            self._streaks = functional.pad(self._streaks, (0, lack))
        settled = (self._streaks[slots] >= self.settings.streak) & (slots > 0)
        skipping = step < (1 - self.settings.finish) * self._stage.steps and bool(settled.any())
        if not (skipping or len(self._held)):
            return batch
        factors = torch.where(settled & skipping, self._factors_if_settled(step, len(batch)), 1.0)
        kept = factors > 0
        if self._stage.batch_of:
            return self._join(step, batch, batch.row_ids[kept], factors[kept])
        return _scaled(batch.select(kept.nonzero()[:, 0].tolist()), factors[kept])

    def _factors_if_settled(self, step: int, rows: int) -> Tensor:
        generator = torch.Generator().manual_seed(keyed_seed(self._stage.seed, self.name, step))
        draws = torch.rand(rows, generator=generator)
        drawn = draws >= self.settings.skip
        if not self._stage.batch_of:
            drawn |= draws == draws.max()  # rows cannot wait here, so the step needs one
        return drawn / (1 - self.settings.skip)

    def _join(self, step: int, batch: Batch, ids: Tensor, factors: Tensor) -> Batch:
        """The rows that have waited and those of `ids`, or none while they are too few."""
        assert self._stage.batch_of
        ids, factors = torch.cat([self._held, ids]), torch.cat([self._factors, factors])
        if not len(ids) or (len(ids) < _FULL_ENOUGH * len(batch) and step + 1 < self._stage.steps):
            self._held, self._factors = ids, factors
            return batch.select([])
        self._held, self._factors = ids[:0], factors[:0]
        return _scaled(self._stage.batch_of(ids.tolist(), step), factors)

    def scale_losses(self, step: int, batch: Batch, prediction: Prediction) -> Tensor:
        scored = batch.weights != 0
        wrong = torch.zeros_like(scored).index_put(
            (scored,), prediction.logits.argmax(-1) != batch.targets[scored]
        )
        self._seen.append((batch.row_ids.cpu() + 1, wrong.view(len(batch), -1).any(1).cpu()))
        return prediction.losses

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            group["lr"] *= min(self._joined, _MOST_MADE_UP) ** (1 if isinstance(optimizer, SGD) else 0.5)
        self._joined = 0

    def after_step(self, step: int, optimizer: Optimizer) -> None:
        for slots, wrong in processes.pooled(self._seen):
            streaks = self._streaks[slots]
            self._streaks[slots] = torch.where(
                (streaks == _FORGOTTEN) | (wrong & (streaks > 0)), _FORGOTTEN, (streaks + 1) * ~wrong
            )
        self._seen = []

    def state(self) -> dict[str, Tensor]:
        waiting = {"held": self._held, "factors": self._factors, "joined": torch.tensor(self._joined)}
        return {"streaks": self._streaks} | waiting

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._streaks, self._held, self._factors = state["streaks"], state["held"], state["factors"]
        self._joined = int(state["joined"])


def _scaled(batch: Batch, factors: Tensor) -> Batch:
    return batch.with_weights(batch.weights * factors.view(-1, *[1] * (batch.weights.ndim - 1)))
