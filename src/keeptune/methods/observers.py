"""Methods that watch a stage, to log it or to end it early. Jobs add them; none is registered."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import tracking
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune import processes, progress
from keeptune.errors import InputError, RunError, first_line
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import Tokens
from keeptune.models.adapters import changing_weights
from keeptune.models.objectives import denominator, row_groups, total_loss
from keeptune.models.sharding import sliced_like, whole
from keeptune.runs.folder import TENSORBOARD
from keeptune.runs.records import StepLog
from keeptune.train.method import Method, Stage

_PROJECT = "keeptune"
FEWEST_ROWS = 80  # in the data: a tenth of fewer says too little
_SHARE, _MOST_ROWS = 0.1, 32
_READINGS_AN_EPOCH, _PATIENCE = 4, 2
# Most of a narrow job's gain is its format, so progress is also set against the loss that is left.
_OF_THE_GAIN, _OF_WHAT_IS_LEFT, _LEAST_NATS = 0.01, 0.05, 0.002


def require_trackers(names: Sequence[str]) -> None:
    for name in (name for name in names if find_spec(name) is None):
        raise InputError(f"--log {name} needs that package. Run: pip install {name}")


class Logbook(Method):
    """Sends the log to TensorBoard, W&B or MLflow. A tracker that fails is dropped; training continues."""

    name = "logbook"

    def __init__(self) -> None:
        super().__init__()
        self._trackers: dict[str, Any] = {}

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        figures = {"loss": log.loss, "lr": log.lr, "tokens_per_second": log.tokens / max(log.seconds, 1e-9)}
        figures |= {f"loss_{name}": loss for name, loss in log.extra.items()}
        self.write({f"train/{name}": value for name, value in figures.items()}, log.step)
        return False

    def write(self, figures: Mapping[str, float], step: int) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                tracker.log(dict(figures), step=step)
            except Exception as error:  # each has errors of its own
                progress.warn(f"Logging to {name} failed, and stops here: {first_line(error)}.")
                with suppress(Exception):
                    self._trackers.pop(name).finish()

    @contextmanager
    def opened(self, names: Sequence[str], folder: Path, settings: Mapping[str, Any]) -> Iterator[Self]:
        """The run is named after `folder`, where TensorBoard's files go. Only the first process logs."""
        plain = {key: value for key, value in settings.items() if isinstance(value, int | float | str)}
        try:
            for name in () if processes.index() else dict.fromkeys(names):
                self._trackers[name] = _start(name, folder, plain)
            yield self
        finally:
            while self._trackers:
                self._trackers.popitem()[1].finish()


def _start(name: str, folder: Path, settings: Mapping[str, Any]) -> Any:
    try:
        if name == "tensorboard":
            tracker = tracking.TensorBoardTracker(TENSORBOARD, folder)
        elif name == "wandb":
            tracker = tracking.WandBTracker(_PROJECT, name=folder.name)
        else:
            tracker = tracking.MLflowTracker(_PROJECT, run_name=folder.name)
        tracker.start()
        tracker.store_init_configuration(dict(settings))
    except Exception as error:  # each has errors of its own
        raise RunError(
            f"{name} did not start: {first_line(error)}. Set it up, or leave out --log."
        ) from error
    return tracker


class EarlyStop(Method):
    """Stops after `patience` validation losses without a new best, or at the first that is at most `below`.

    Either way the stage ends with the weights of the best one, taken at step `best_step`.
    """

    name = "early-stop"

    def __init__(
        self, read: Callable[[nn.Module], float], every: int, patience: int, below: float | None
    ) -> None:
        super().__init__()
        self._read, self._every, self._patience = read, every, patience
        self._below = -math.inf if below is None else below
        self._best: dict[str, Tensor] = {}
        self.best_loss, self.best_step = math.inf, 0

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        self._steps = stage.steps
        return model

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        if log.step % self._every and log.step < self._steps:
            return False
        if (loss := self._read(model)) < self.best_loss:
            self.best_loss, self.best_step = loss, log.step
            self._best = {
                name: whole(weight.detach()).to("cpu", copy=True)
                for name, weight in changing_weights(model).items()
            }
        return loss <= self._below or log.step - self.best_step >= self._patience * self._every

    def end_stage(self, model: nn.Module) -> None:
        with torch.no_grad():
            for name, best in self._best.items():
                weight = model.get_parameter(name)
                weight.copy_(sliced_like(best, weight))

    def state(self) -> dict[str, Tensor]:
        return self._best | {"": torch.tensor([self.best_loss, self.best_step], dtype=torch.float64)}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.best_loss, step = state.pop("").tolist()
        self._best, self.best_step = state, int(step)


def is_flat(losses: list[float]) -> bool:
    """The first of them is from before training."""
    if len(losses) < _PATIENCE + 2:
        return False
    earlier = min(losses[1:-_PATIENCE])
    enough = max(_LEAST_NATS, min(_OF_THE_GAIN * (losses[0] - earlier), _OF_WHAT_IS_LEFT * earlier))
    return earlier - min(losses[-_PATIENCE:]) < enough


@dataclass(frozen=True)
class _Example:
    """A row, or the rows of a pair."""

    rows: list[Tokens]
    row_id: int

    @property
    def key(self) -> frozenset[tuple[int, ...]]:
        """The same for its copies."""
        return frozenset(tuple(row.ids) for row in self.rows)


def _collated(examples: Sequence[_Example]) -> Batch:
    rows = [row for one in examples for row in one.rows]
    return collate(rows, [one.row_id for one in examples for _ in one.rows])


class Plateau(Method):
    """Ends a run of several epochs once it has stopped learning. It is on if no length is given.

    A few training rows are set aside for validation, so that no probe affects the decision. They rejoin for
    the last epoch. If their loss goes flat before that, they rejoin at once, and the learning rate falls to
    zero within half an epoch. Either way every row is trained on.
    """

    name = "plateau"
    shardable = True

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.steps_per_epoch
        self._model, self._stage, self._epoch = model, stage, stage.steps_per_epoch
        # From this step on the rows take part, and at that one the run ends.
        self._rejoin, self._end = stage.steps - self._epoch, stage.steps
        last_epoch = map(stage.batches, range(self._rejoin, self._end))
        distinct = {one.key: one for batch in last_epoch for one in self._examples(batch)}
        # Of a few rows with many copies each, each teaches something that the others do not.
        count = min(round(_SHARE * len(distinct)), _MOST_ROWS) * (len(distinct) >= FEWEST_ROWS)
        self._validation = list(distinct.values())[:count]
        self._keys = {one.key for one in self._validation}  # a row's copies are set aside too
        every = max(1, self._epoch // _READINGS_AN_EPOCH)
        self._due = range(self._epoch - _PATIENCE * every, self._rejoin + 1, every) if count else ()
        self._losses: list[float] = []
        return model

    def overhead(self) -> float:
        return 0.25 * len(self._due) * sum(len(ids) for key in self._keys for ids in key) / self._stage.steps

    def _examples(self, batch: Batch) -> list[_Example]:
        rows, ids = batch.examples(), batch.row_ids.tolist()
        groups = row_groups(self._stage.objective, batch)
        return [_Example([rows[row] for row in group], ids[group[0]]) for group in groups]

    def _read(self, model: nn.Module) -> float:
        batch, objective = _collated(self._validation), self._stage.objective
        return total_loss(model, objective, [batch]) / denominator(objective, batch)

    def choose_batch(self, step: int, batch: Batch) -> Batch:
        if step == 0 and self._validation:  # only by now does DPO have the starting model's scores
            self._losses = [self._read(self._model)]
        rows = self._examples(batch)
        if step < self._rejoin:
            # A batch must not be left with nothing to train on.
            rows = [row for row in rows if row.key not in self._keys] or rows
        elif self._end < self._stage.steps:
            # They come early, while the learning rate is still high.
            steps = math.ceil((self._end - self._rejoin) / 2)
            rows += self._validation[step - self._rejoin :: steps] if step < self._rejoin + steps else []
        return _collated(rows)

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        if step > self._rejoin:
            # The schedule would take the learning rate to zero at its own last step.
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
                    "With --no-early-stopping it runs its full length."
                )
        return log.step >= self._end

    def state(self) -> dict[str, Tensor]:
        return {"course": torch.tensor([self._rejoin, self._end, *self._losses], dtype=torch.float64)}

    def load_state(self, state: dict[str, Tensor]) -> None:
        rejoin, end, *self._losses = state["course"].tolist()
        self._rejoin, self._end = int(rejoin), int(end)
