"""Ending a run of several epochs once it has stopped learning. It joins the stack when no length is given.

A few training rows are set aside and their loss is read as the run goes on, so no probe has a say. They
rejoin for the last epoch. If their loss goes flat before that, they rejoin at once, and the rate falls to
zero within half an epoch. Either way every row is trained on.
"""

import math

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune import progress
from keeptune.inputs.batch import Batch, collate
from keeptune.methods.trimming import total_loss
from keeptune.runs.records import StepLog
from keeptune.train.method import Method, Stage

FEWEST_ROWS = 80  # in the data: a tenth of fewer says too little
_SHARE, _MOST_ROWS = 0.1, 32
_READINGS_AN_EPOCH, _PATIENCE = 4, 2
# Most of a narrow job's gain is its format, so progress is also set against the loss that is left.
_OF_THE_GAIN, _OF_WHAT_IS_LEFT, _LEAST_NATS = 0.01, 0.05, 0.002


def is_flat(losses: list[float]) -> bool:
    """The first of them is from before training."""
    if len(losses) < _PATIENCE + 2:
        return False
    earlier = min(losses[1:-_PATIENCE])
    enough = max(_LEAST_NATS, min(_OF_THE_GAIN * (losses[0] - earlier), _OF_WHAT_IS_LEFT * earlier))
    return earlier - min(losses[-_PATIENCE:]) < enough


class Plateau(Method):
    name = "plateau"
    shardable = True

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.steps_per_epoch
        self._stage, self._epoch = stage, stage.steps_per_epoch
        # From this step on the rows take part, and at that one the run ends.
        self._rejoin, self._end = stage.steps - self._epoch, stage.steps
        last_epoch = map(stage.batches, range(self._rejoin, self._end))
        distinct = {
            tuple(tokens.ids): (tokens, row_id)
            for batch in last_epoch
            for tokens, row_id in zip(batch.examples(), batch.row_ids.tolist(), strict=True)
        }
        # Of a few rows with many copies each, every one is a lesson that the others do not teach.
        count = min(round(_SHARE * len(distinct)), _MOST_ROWS) * (len(distinct) >= FEWEST_ROWS)
        self._watched = list(distinct.values())[:count]
        self._ids = {tuple(tokens.ids) for tokens, _ in self._watched}  # a row's copies are set aside too
        every = max(1, self._epoch // _READINGS_AN_EPOCH)
        self._due = range(self._epoch - _PATIENCE * every, self._rejoin + 1, every) if count else ()
        self._losses = [self._read(model)] if count else []
        return model

    def overhead(self) -> float:
        return 0.25 * len(self._due) * sum(map(len, self._ids)) / self._stage.steps

    def _read(self, model: nn.Module) -> float:
        batch = collate([tokens for tokens, _ in self._watched])
        return total_loss(model, self._stage.objective, [batch]) / float(batch.weights.sum())

    def choose_batch(self, step: int, batch: Batch) -> Batch:
        rows = list(zip(batch.examples(), batch.row_ids.tolist(), strict=True))
        if step < self._rejoin:
            # A batch must not be left with nothing to train on.
            rows = [row for row in rows if tuple(row[0].ids) not in self._ids] or rows
        elif self._end < self._stage.steps:
            # They come early, while the rate is still high.
            steps = math.ceil((self._end - self._rejoin) / 2)
            rows += self._watched[step - self._rejoin :: steps] if step < self._rejoin + steps else []
        return collate([tokens for tokens, _ in rows], [row_id for _, row_id in rows])

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        if step > self._rejoin:
            # The schedule would take the rate to zero at its own last step.
            wanted, scheduled = (
                (end - step) / (end - self._rejoin) for end in (self._end, self._stage.steps)
            )
            for group in optimizer.param_groups:
                group["lr"] *= wanted / scheduled

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        if log.step in self._due and self._end == self._stage.steps:
            self._losses.append(self._read(model))
            if is_flat(self._losses):
                self._rejoin, self._end = log.step, log.step + math.ceil(self._epoch / 2)
                progress.note(
                    f"Held-out learning is flat at step {log.step}, so training ends at step {self._end}. "
                    "With --epochs or --steps it runs its full length."
                )
        return log.step >= self._end

    def state(self) -> dict[str, Tensor]:
        return {"course": torch.tensor([self._rejoin, self._end, *self._losses], dtype=torch.float64)}

    def load_state(self, state: dict[str, Tensor]) -> None:
        rejoin, end, *self._losses = state["course"].tolist()
        self._rejoin, self._end = int(rejoin), int(end)
