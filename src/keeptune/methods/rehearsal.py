"""Training on old text beside the new: as a loss of its own, or mixed into the batch."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from keeptune.inputs.batch import Batch, collate, joined
from keeptune.inputs.encode import Tokens
from keeptune.methods.anchor.replay import UsesOldText
from keeptune.models.objectives import local_losses
from keeptune.seeds import keyed_seed
from keeptune.train.method import MethodSettings, Stage

OLD_ROW = -1  # the id of every row that is mixed in


class ReplaySettings(MethodSettings):
    strength: float = Field(0.25, ge=0)
    share: float = Field(0.25, gt=0)  # replayed tokens per token of new data
    data: str | None = None  # the user's old text, in place of samples


class Rehearsal(UsesOldText):
    """Rehearsal: train on old text beside the new, with the ordinary loss.

        loss = task loss + strength * mean next-token loss on replayed text

    Without `data`, the starting model writes the text, as in context-free synthetic replay (arXiv
    2505.13811). With `strength` equal to `share`, a replayed token counts about as much as a new one. Here
    the text is cut into crops, and not every sample begins at the start token (`anchor/replay.py`).
    """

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
        yield from local_losses(self._objective, model, batch, scale)


class MixReviewSettings(MethodSettings):
    ratio: float = Field(1.0, ge=0)  # old tokens per new token, in the first period
    decay: float = Field(0.7, gt=0, le=1)
    periods: int = Field(4, ge=1)
    data: str | None = None  # the user's old text, in place of samples


class MixReview(UsesOldText):
    """Mix-review: old text joins the new in each batch, and ever less of it as training goes on.

        old tokens = new tokens * ratio * decay ** period

    One mean loss covers both. The rule is that of He et al. (arXiv 1910.07117), as Jang et al. (arXiv
    2110.03215) apply it with a ratio of 4 and a decay of 0.7. Departures:

    - Their period is an epoch. Many runs here are shorter than one, so the run is cut into `periods` equal
      parts; set that to the number of epochs for their schedule.
    - Old rows make a step larger, where theirs add steps. So the steps see the same new rows as plain
      training.
    - Without `data`, the starting model writes the old text. Either kind is cut into crops
      (`anchor/replay.py`).
    """

    name = "mix-review"
    Settings = MixReviewSettings
    conflicts = frozenset({"replay"})
    shardable = True
    sweep = ({"ratio": 1.0, "decay": 0.7}, {"ratio": 0.25, "decay": 1.0}, {"ratio": 4.0, "decay": 0.7})
    zero_strength = {"ratio": 0.0}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        self._stage, self._labelled = stage, bool(self.language(stage).encoder.labels)
        mean_ratio = sum(map(self._ratio, range(stage.steps))) / stage.steps
        self._mean_tokens = mean_ratio * self.language(stage).tokens_per_step
        self._replay = self.old_text(stage, self._mean_tokens)
        return model

    def overhead(self) -> float:
        return self._mean_tokens + self._replay.overhead() if self.settings.ratio else 0.0

    def choose_batch(self, step: int, batch: Batch) -> Batch:
        wanted = round(self._ratio(step) * int(batch.inputs["attention_mask"].sum()))
        rows = self._old_rows(step, wanted)
        if not rows:
            return batch
        row_ids = functional.pad(batch.row_ids, (0, len(rows)), value=OLD_ROW)
        return replace(joined([batch, collate(rows)]), row_ids=row_ids)

    def _ratio(self, step: int) -> float:
        period = step * self.settings.periods // self._stage.steps
        return self.settings.ratio * self.settings.decay**period

    def _old_rows(self, step: int, tokens: int) -> list[Tokens]:
        order = random.Random(keyed_seed(self._stage.seed, self.name, step))
        rows: list[Tokens] = []
        draws = count()
        while tokens > 1:  # a lone token has nothing to predict
            drawn = _rows_of(self._replay.batch(step, next(draws)))
            order.shuffle(drawn)  # the long ones come first, and would fill a small share alone
            for row in drawn:
                if tokens > 1:
                    # A classifier's row ends with its label, so it cannot be cut.
                    rows.append(row if self._labelled else Tokens(row.ids[:tokens], row.trained[:tokens]))
                    tokens -= len(rows[-1])
        return rows


def _rows_of(batch: Batch) -> list[Tokens]:
    rows = []
    for row, end in enumerate((batch.inputs["attention_mask"].sum(1) - 1).tolist()):
        # A label that the starting model supplied is among the targets only.
        ids = [int(batch.inputs["input_ids"][row, 0]), *batch.targets[row, :end].tolist()]
        rows.append(Tokens(ids, [False, *batch.weights[row, :end].bool().tolist()]))
    return rows
