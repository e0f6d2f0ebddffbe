"""Searching for the edit of a fine-tune's weights that keeps most of its learning within a budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from keeptune import progress
from keeptune.errors import InputError, listed
from keeptune.inputs.batch import Batch
from keeptune.measure.steering import Drift, Gauge
from keeptune.methods.lines import depth_factors
from keeptune.methods.trimming import total_loss
from keeptune.models.modes import twin
from keeptune.models.objectives import Objective
from keeptune.runs.records import Edit, perplexity_change

_TRIES = 3  # of each family
_LEAST_SIZE = 0.05

Factors = dict[str, float]  # by parameter: the share of its update that is kept


@dataclass(frozen=True)
class Candidate:
    name: str
    factors: Factors
    learning: float
    drift: Drift

    def record(self, chosen: bool) -> Edit:
        drift = perplexity_change(self.drift.worst)
        return Edit(name=self.name, learning=self.learning, drift=drift, chosen=chosen)


class EditSearch:
    """Learning is read on `batches` of the new data, and drift on the steering rows. No probe has a say."""

    def __init__(
        self,
        base: Any,
        tuned: Any,
        objective: Objective,
        batches: Sequence[Batch],
        gauge: Gauge,
        limit: float,
    ) -> None:
        self._old = dict(base.named_parameters(remove_duplicate=False))
        self._tuned, self._objective, self._batches, self._gauge = tuned, objective, batches, gauge
        self._limit = math.log1p(limit)
        shapes = {name: weight.shape for name, weight in self._old.items()}
        if other := [name for name, weight in tuned.named_parameters() if shapes.get(name) != weight.shape]:
            raise InputError(
                f"The two models differ in shape ({listed(other)}), so their weights cannot be mixed. "
                "Give the model that it was tuned from; if tokens were added, resize it and save it again."
            )
        self._before = total_loss(base, objective, batches)
        self._gain = self._before - total_loss(tuned, objective, batches)
        if not self._gain > 0:
            raise InputError(
                "The tuned model is no better than the base on the data, so there is no learning to keep. "
                "Give the data that it was tuned on, and BASE before TUNED."
            )

    def edited(self, factors: Factors) -> Any:
        model = twin(self._tuned)
        for name, weight in model.named_parameters():
            weight.data = torch.lerp(self._old[name].to(weight), weight.data, factors.get(name, 1.0))
        return model

    def judged(self, name: str, model: Any, factors: Factors | None = None) -> Candidate:
        learning = (self._before - total_loss(model, self._objective, self._batches)) / self._gain
        return Candidate(name, factors or {}, learning, self._gauge.read(model))

    def within(self, candidate: Candidate) -> bool:
        return candidate.drift.bound <= self._limit

    def best(self, candidates: Sequence[Candidate]) -> Candidate:
        """The most learning within the budget, or failing that the least drift."""
        if fitting := list(filter(self.within, candidates)):
            return max(fitting, key=lambda candidate: candidate.learning)
        return min(candidates, key=lambda candidate: candidate.drift.bound)

    def run(self) -> list[Candidate]:
        tried = [self.judged("unchanged", self._tuned)]
        if self.within(tried[0]):
            return tried
        families = list(self._families())
        with progress.bar("Trying weight edits", _TRIES * len(families)) as advance:
            for label, factors_at in families:
                size, last = 1.0, tried[0]
                for _ in range(_TRIES):
                    # Drift grows about with the square of the distance.
                    ratio = self._limit / max(last.drift.bound, self._limit / 4, 1e-9)
                    wanted = min(max(0.97 * size * ratio**0.55, _LEAST_SIZE), 0.99)
                    if abs(wanted - size) > 0.05 * size or not self.within(last):
                        size, factors = wanted, factors_at(wanted)
                        last = self.judged(label.format(size), self.edited(factors), factors)
                        tried.append(last)
                    advance(1)
        return tried

    def _families(self) -> Iterator[tuple[str, Callable[[float], Factors]]]:
        """Each runs from the base at size 0 to the tuned model at size 1."""
        names = [name for name, _ in self._tuned.named_parameters()]
        yield "weight averaging, {:.0%} of the update", lambda size: dict.fromkeys(names, size)

        def by_depth(size: float) -> Factors:
            spread = min(size, 1 - size)
            return depth_factors(names, size - spread, 2 * spread)

        with suppress(InputError):  # a model of one block has no depth
            by_depth(0.5)
            yield "LiNeS, {:.0%} of the update at middle depth", by_depth
