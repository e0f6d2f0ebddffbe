"""CTR with gates that are measured on the new task's labels. The paper's form is in `masks.py`."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from keeptune.jobs.tasks.methods.base import left_out_error
from keeptune.jobs.tasks.methods.merged import Merged, MergedSettings

# Of a task's logits beside the untrained features. At full size, useless ones would add much noise.
_ANSWERS_SCALE = 0.3
# Times the read-out's error, which was fitted to the new labels as an earlier task was not.
_NEARLY = 1.35


class MeasuredSettings(MergedSettings):
    routing: Literal["measured"] = "measured"
    margin: float = Field(0.03, ge=0, le=1)


class CTR(Merged):
    """Each task has a capsule, and draws on those of the earlier tasks whose gates are open.

    After Ke et al. (arXiv 2112.02706). The yardstick is the leave-one-out error of a ridge read-out of the
    new labels from the untrained features. An earlier task's gate opens in either of two cases:

    - It has the same labels, and its answers as they stand are nearly as good as that read-out. Then the two
      ask one question, and the gate opens both ways: the earlier task is averaged with the new one too.
    - Its features lower the error by `margin`, and so do its answers when joined to the untrained features.
      Features alone would pass a task that has only kept what the encoder knew.

    Departures from the paper:

    - Gates are measured once for each pair of tasks, not learned for each row. The paper's get no signal:
      they see no labels, and a signed weight after each does their work, so the loss is indifferent to them.
    - A capsule is a whole adapter, not three numbers a token, and routing is `Merged`'s: training starts from
      the open capsule that has seen most rows, or else afresh, and the result is averaged with all open ones.
    - There are no task masks. They let every task use all earlier units, which is a way around the gates.
      An old task is kept by its own copy of the adapter instead.
    - Layer norms and old capsules never train again. An old task changes only by that average.
    """

    name = "ctr"
    Settings = MeasuredSettings
    lr_scale = 2.0  # a task whose gates are all shut has far to go
    reliance = "1 where the gate from an earlier task is open, so that its weights are drawn on."

    def begin(self) -> None:
        self._both_ways: list[int] = []
        super().begin()

    def end_stage(self, model: nn.Module) -> None:
        super().end_stage(model)
        self.memory[f"open/{self.stage.task}"] = torch.tensor(self._similar, dtype=torch.long)
        for task in self._both_ways:
            others = [*self.memory[f"open/{task}"].tolist(), self.stage.task]
            self.memory[f"open/{task}"] = torch.tensor(others)
            self._load(self._served(task, others), task)

    def _route(
        self, earlier: list[Tensor], untrained: Tensor, targets: Tensor
    ) -> tuple[list[int], int | None]:
        yardstick, labels = left_out_error(untrained, targets), self.model.labels
        truth = functional.one_hot(targets, len(labels[-1]))

        def asks_the_same(task: int, features: Tensor) -> bool:
            # Halved, since a head that is mostly right is also overconfident.
            answers = (self.model.heads[task](features) / 2).softmax(-1)
            return labels[task] == labels[-1] and (answers - truth).square().mean() < _NEARLY * yardstick

        def helps(task: int, features: Tensor) -> bool:
            logits = self.model.heads[task](features)
            joined = torch.cat([_standardised(untrained), _ANSWERS_SCALE * _standardised(logits)], 1)
            error = max(left_out_error(features, targets), left_out_error(joined, targets))
            return error < (1 - self.settings.margin) * yardstick

        self._both_ways = [task for task, one in enumerate(earlier) if asks_the_same(task, one)]
        similar = [task for task, one in enumerate(earlier) if task in self._both_ways or helps(task, one)]
        start = max(reversed(similar), key=self._experience, default=None)
        if start is not None:
            self.memory[f"inherited/{self.stage.task}"] = torch.tensor(self._experience(start))
        return similar, start

    def _experience(self, task: int) -> int:
        """The rows that its capsule has trained on. The latest may have few, if its gates were shut."""
        return int(self.memory[f"rows/{task}"] + self.memory.get(f"inherited/{task}", 0))


def _standardised(rows: Tensor) -> Tensor:
    """Centred, with a mean squared length of 1."""
    centred = rows - rows.mean(0)
    return centred / centred.square().sum(1).mean().sqrt().clamp(min=1e-12)
