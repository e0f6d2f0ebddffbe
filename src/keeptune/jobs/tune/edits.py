"""Searching for the edit of a fine-tune's weights that keeps most of its learning within a budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from keeptune import progress
from keeptune.errors import InputError, listed
from keeptune.inputs.batch import Batch
from keeptune.measure.steering import Drift, DriftEval
from keeptune.methods.budget import largest_share
from keeptune.methods.lines import depth_factors
from keeptune.methods.trimming import total_loss
from keeptune.models.modes import twin
from keeptune.models.objectives import Objective
from keeptune.runs.records import Edit, perplexity_change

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
        gauge: DriftEval,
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

    def _excess(self, candidate: Candidate, answers: bool = True) -> float:
        return max(candidate.drift.bound / max(self._limit, 1e-9), answers * candidate.drift.astray)

    def within(self, candidate: Candidate) -> bool:
        return self._excess(candidate) <= 1

    def best(self, candidates: Sequence[Candidate], answers: bool = True) -> Candidate:
        """The most learning within the budget, or failing that the nearest to it."""
        return max(candidates, key=lambda one: (-max(1.0, self._excess(one, answers)), one.learning))

    def run(self) -> list[Candidate]:
        tried = [self.judged("unchanged", self._tuned)]
        if self._excess(tried[0], answers=False) <= 1:
            return tried
        families = list(self._families())
        with progress.bar("Trying weight edits", len(families)) as advance:
            for label, factors_at in families:
                size, _ = largest_share(
                    partial(self._drift_at, factors_at), tried[0].drift, self._limit, _LEAST_SIZE
                )
                tried.append(self.judged(label.format(size), self.edited(factors_at(size)), factors_at(size)))
                advance(1)
        return tried

    def _drift_at(self, factors_at: Callable[[float], Factors], size: float) -> Drift:
        return self._gauge.read(self.edited(factors_at(size)), answers=False)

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
