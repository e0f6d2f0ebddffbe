"""Mix-review: old text joins the new in each batch, and ever less of it as training goes on.

    old tokens = new tokens * ratio * decay ** period

One mean loss covers both. The rule is that of He et al. (arXiv 1910.07117), as Jang et al. (arXiv
2110.03215) apply it with a ratio of 4 and a decay of 0.7. Departures:

- Their period is an epoch. Many runs here are shorter than one, so the run is cut into `periods` equal
  parts; set that to the number of epochs for their schedule.
- Old rows make a step larger, where theirs add steps. So the steps see the same new rows as plain training.
- Without `data`, the starting model writes the old text. Either kind is cut into crops (`samples.py`).
"""

import random
from itertools import count

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import Tokens
from keeptune.methods.old_text import UsesOldText
from keeptune.seeds import keyed_seed
from keeptune.train.method import MethodSettings, Stage

OLD_ROW = -1  # the id of every row that is mixed in


class MixReviewSettings(MethodSettings):
    ratio: float = Field(1.0, ge=0)  # old tokens per new token, in the first period
    decay: float = Field(0.7, gt=0, le=1)
    periods: int = Field(4, ge=1)
    data: str | None = None  # the user's old text, in place of samples


class MixReview(UsesOldText):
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
        return _joined(batch, collate(rows, [OLD_ROW] * len(rows))) if rows else batch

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


def _joined(first: Batch, second: Batch) -> Batch:
    width = max(first.targets.shape[1], second.targets.shape[1])

    def stacked(*tensors: Tensor) -> Tensor:
        padded = [functional.pad(tensor, (0, width - tensor.shape[1])) for tensor in tensors]
        return torch.cat([tensor.to(tensors[0]) for tensor in padded])

    return Batch(
        {name: stacked(first.inputs[name], tensor) for name, tensor in second.inputs.items()},
        stacked(first.targets, second.targets),
        stacked(first.weights, second.weights),
        torch.cat([first.row_ids, second.row_ids.to(first.row_ids)]),
    )
