"""Holding a run to a forgetting budget. It joins the stack when `--budget` is given.

Under Adam, drift grows about with the sum of the squared learning rates. A stronger penalty alone does not
stop that, since its own gradient is noisy too. So each evaluation of the steering rows forecasts the final
drift, and adjusts both the protection's strength and the learning rate. Any excess that remains at the end is
removed by shortening the update.

A chat model's answers steer the strength alone: a lower learning rate loses the task without saving them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune import progress
from keeptune.measure.steering import Drift, DriftEval
from keeptune.methods.updates import LEAST_SHARE, Interpolation, line_start
from keeptune.runs.records import Steering, StepLog, perplexity_change
from keeptune.train.method import Method, Stage

_FEWEST_READINGS, _MOST_READINGS = 4, 50
_READING_SHARE = 0.25  # tokens read per token trained: a sixteenth of the training time
_LEAST_PRESSURE, _MOST_PRESSURE = 1 / 8, 8.0
_LEAST_LR_FACTOR = 0.2
# Training may end this many times over the limit, since the last fifth of an update teaches little.
_OVERSHOOT = 1.5
_TRIES_TO_SHORTEN = 5
_CLOSE_ENOUGH, _WELL_INSIDE = 0.95, 0.7  # of the limit


class Control(NamedTuple):
    """From `step` on: the factors on the protection's strength and on the scheduled learning rate."""

    step: int
    pressure: float
    lr_factor: float


def next_control(last: Control, step: int, grown: float, room: float, spent: float, left: float) -> Control:
    """Drift has `grown`, of the `room` for it. Squared learning rates sum to `spent`, with `left` to come."""
    pace = max(grown, 1e-9) / spent
    forecast = grown + pace * last.lr_factor**2 * left
    change = min(max(math.sqrt(max(forecast, 0) / max(room, 1e-9)), 0.5), 2.0)
    # Use up the room that is left, but go no slower than a run that fits it with one factor throughout.
    squared = max((room - grown) / left, room / (spent / last.lr_factor**2 + left)) / pace
    return Control(
        step,
        pressure=min(max(last.pressure * change, _LEAST_PRESSURE), _MOST_PRESSURE),
        lr_factor=min(max(math.sqrt(max(squared, 0)), _LEAST_LR_FACTOR), 1.0),
    )


def largest_share(
    read: Callable[[float], Drift], whole: Drift, limit: float, least: float
) -> tuple[float, Drift]:
    """The most of an update whose drift is within `limit`, or else the least that was tried."""
    tried, share = {1.0: whole}, 1.0
    for _ in range(_TRIES_TO_SHORTEN):
        fitting = max((one for one in tried if tried[one].bound <= limit), default=None)
        if (
            fitting == 1
            or (fitting and tried[fitting].bound >= _CLOSE_ENOUGH * limit)
            or (not fitting and share <= least)
        ):
            break
        over = min(one for one in tried if one > (fitting or 0))
        # Drift grows about with the square of the distance, so its root is nearly a straight line.
        low, high = (math.sqrt(max(tried[one].bound, 0)) if one else 0.0 for one in (fitting, over))
        # Where it is straighter than that, every try would land just over the limit.
        aim = (1 + _CLOSE_ENOUGH) / 2 if fitting or len(tried) == 1 else _WELL_INSIDE
        along = (math.sqrt(aim * limit) - low) / (high - low)
        share = max(least, (fitting or 0) + along * (over - (fitting or 0)))
        tried[share] = read(share)
    share = max((one for one in tried if tried[one].bound <= limit), default=min(tried))
    return share, tried[share]


class BudgetKeeper(Method):
    name = "budget"
    needs_reference = shardable = True

    def __init__(
        self,
        limit: float,
        drift_eval: DriftEval,
        steered: Sequence[Method],
        rates: Sequence[float],
        drift: float = 0.0,
    ) -> None:
        """`rates` are the scheduled learning rates, by step. `drift` is the model's at the start."""
        super().__init__()
        self._limit = math.log1p(limit)  # in nats
        self._drift_eval, self._steered, self._rates, self._first_drift = drift_eval, steered, rates, drift
        self._controls = [Control(0, 1.0, 1.0)]
        self.outcome: Steering | None = None

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.reference and stage.language
        self._start = line_start(model, stage.reference)
        for method in self._steered:
            method.budgeted = True
        affordable = _READING_SHARE * stage.steps * stage.language.tokens_per_step / self._drift_eval.cost
        count = min(max(int(affordable), _FEWEST_READINGS), _MOST_READINGS)
        # Denser early on, while the learning rate is high and a correction still has an effect.
        self._due = {math.ceil(stage.steps * (index / (count + 1)) ** 2) for index in range(1, count + 1)}
        self._due -= {stage.steps}
        return model

    def overhead(self) -> float:
        return 0.25 * (len(self._due) + 1) * self._drift_eval.cost / len(self._rates)

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            group["lr"] *= self._controls[-1].lr_factor

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        if log.step in self._due:
            ends = [control.step for control in self._controls[1:]] + [log.step]
            spent = sum(
                (control.lr_factor * rate) ** 2
                for control, end in zip(self._controls, ends, strict=True)
                for rate in self._rates[control.step : end]
            )
            left = sum(rate**2 for rate in self._rates[log.step :])
            drift, last = self._drift_eval.read(model), self._controls[-1]
            grown, room = drift.bound - self._first_drift, _OVERSHOOT * self._limit - self._first_drift
            control = next_control(last, log.step, grown, room, spent, left)
            if self._drift_eval.behaviour:
                # Room in perplexity is no reason to weaken the protection of a chat model's behaviour.
                least = min(2 * last.pressure, _MOST_PRESSURE) if drift.excess > 1 else 1.0
                control = control._replace(pressure=max(control.pressure, least))
            self._controls.append(control)
            self._press()
        return False

    def _press(self) -> None:
        for method in self._steered:
            method.pressure = self._controls[-1].pressure

    def end_stage(self, model: nn.Module) -> None:
        update = Interpolation(model, self._start)

        def read(share: float) -> Drift:
            update.move_to(share)
            return self._drift_eval.read(model, answers=False)

        share, drift = largest_share(read, read(1.0), self._limit, LEAST_SHARE)
        update.move_to(share)
        drift = self._drift_eval.read(model) if self._drift_eval.behaviour else drift
        if update.share < 1:
            progress.note(f"To meet the budget, the update is shortened to {update.share:.0%}.")
        self.outcome = Steering(
            drift={name: perplexity_change(change) for name, change in drift.changes.items()},
            pressure=[(control.step, control.pressure) for control in self._controls[1:]],
            rate=[(control.step, control.lr_factor) for control in self._controls[1:]],
            share=update.share,
            answers=drift.answers,
        )

    def state(self) -> dict[str, Tensor]:
        return {"courses": torch.tensor(self._controls, dtype=torch.float64)}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._controls = [Control(int(step), *factors) for step, *factors in state["courses"].tolist()]
        self._press()
