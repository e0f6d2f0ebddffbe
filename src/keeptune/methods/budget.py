"""Holding a run to a forgetting budget. It joins the stack when `--budget` is given.

Now and then it reads the drift on the steering rows, and raises or lowers the pressure of the methods
that have a strength. At the end it shortens the update if the drift may still be over the limit.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from keeptune import progress
from keeptune.measure.steering import Gauge
from keeptune.methods.trimming import LEAST_SHARE, Retreat, starting_weights
from keeptune.runs.records import Steering, StepLog, perplexity_change
from keeptune.train.method import Method, Stage

_FEWEST_READINGS, _MOST_READINGS = 4, 50
_READING_SHARE = 0.25  # tokens read per token trained: a sixteenth of the training time
_LEAST_PRESSURE, _MOST_PRESSURE = 1 / 8, 64.0
_TRIES_TO_SHORTEN = 4


def next_pressure(pressure: float, drift: float, limit: float) -> float:
    """Drift falls about in step with the pressure, but a reading is noisy, so each move is bounded."""
    ratio = drift / limit if limit else math.inf
    return min(max(pressure * min(max(ratio, 0.5), 4.0), _LEAST_PRESSURE), _MOST_PRESSURE)


class BudgetKeeper(Method):
    name = "budget"
    needs_reference = True

    def __init__(self, limit: float, gauge: Gauge, steered: Sequence[Method]) -> None:
        super().__init__()
        self._limit = math.log1p(limit)  # in nats
        self._gauge = gauge
        self._steered = steered
        self._history: list[tuple[int, float]] = []
        self.outcome: Steering | None = None

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.reference and stage.language
        self._start = starting_weights(model, stage.reference)
        self._steps = stage.steps
        affordable = _READING_SHARE * stage.steps * stage.language.tokens_per_step / self._gauge.cost
        count = min(max(int(affordable), _FEWEST_READINGS), _MOST_READINGS)
        self._due = {math.ceil(stage.steps * index / (count + 1)) for index in range(1, count + 1)}
        self._due -= {stage.steps}
        return model

    def overhead(self) -> float:
        return 0.25 * (len(self._due) + 1) * self._gauge.cost / self._steps

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        if log.step in self._due:
            drift = self._gauge.read(model)
            # Part of the drift is the optimiser's noise, which goes as the rate decays.
            allowed = self._limit * (2 - log.step / self._steps)
            self._history.append((log.step, next_pressure(self.pressure, drift.bound, allowed)))
            self._press()
        return False

    def _press(self) -> None:
        for method in self, *self._steered:
            method.pressure = self._history[-1][1] if self._history else 1.0

    def end_stage(self, model: nn.Module) -> None:
        update, drift = Retreat(model, self._start), self._gauge.read(model)
        for _ in range(_TRIES_TO_SHORTEN):
            if drift.bound <= self._limit or update.share <= LEAST_SHARE:
                break
            # Drift grows with the square of the distance, and its interval with the distance itself.
            wanted = update.share * 0.98 * (self._limit / drift.bound) ** 0.6
            update.move_to(max(wanted, LEAST_SHARE))
            drift = self._gauge.read(model)
        if update.share < 1:
            progress.note(f"To meet the budget, the update is shortened to {update.share:.0%}.")
        rises = {name: perplexity_change(change) for name, change in drift.changes.items()}
        self.outcome = Steering(drift=rises, pressure=self._history, share=update.share)

    def state(self) -> dict[str, Tensor]:
        return {"history": torch.tensor(self._history, dtype=torch.float64)} if self._history else {}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._history = [
            (int(step), pressure) for step, pressure in (state["history"].tolist() if state else [])
        ]
        self._press()
