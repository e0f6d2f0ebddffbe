"""Keeping each row's loss as training computes it, so that the rows can be ranked at no further cost."""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from keeptune import processes
from keeptune.inputs.batch import Batch
from keeptune.runs.records import StepLog
from keeptune.train.method import Method


class RowLosses(Method):
    """`tune` adds it to every run. It changes nothing."""

    name = "row-losses"
    shardable = True

    def __init__(self) -> None:
        super().__init__()
        self._pending: list[list[float]] = []  # this process's, in this step
        self._table = array("d")

    def table(self) -> NDArray[np.float64]:
        """[presentations, 4], in the order of training: the step, the row, its summed loss, its targets."""
        return np.array(self._table).reshape(-1, 4)

    def observe_losses(self, step: int, batch: Batch, losses: Tensor) -> None:
        scored = batch.weights != 0  # [rows, positions]
        sums = torch.zeros_like(batch.weights).masked_scatter_(scored, losses.float()).sum(1)
        rows = zip(batch.row_ids.tolist(), sums.tolist(), scored.sum(1).tolist(), strict=True)
        self._pending += [[step, row, loss, targets] for row, loss, targets in rows if row >= 0 and targets]

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        # Sorted, the table does not depend on how the step was divided.
        for presentation in sorted(processes.pooled(self._pending)):
            self._table.extend(presentation)
        self._pending = []
        return False

    def state(self) -> dict[str, Tensor]:
        return {"table": torch.from_numpy(self.table())}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """A checkpoint of an earlier release has none, and the steps before it then go unseen."""
        self._table = array("d", state["table"].numpy().tobytes() if state else b"")
