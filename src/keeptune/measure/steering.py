"""Validation rows and prompts that steer a run. None is in a probe, so the probes can verify the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keeptune.inputs.encode import Encoder
from keeptune.inputs.similarity import Exchange
from keeptune.measure.behaviour import BehaviourEval
from keeptune.measure.probes import BUILTIN_LENGTH, FEWEST_ITEMS, Item, Probe, builtin_rows, file_probe
from keeptune.measure.rules import builtin_cases
from keeptune.measure.scoring import Scores, score
from keeptune.measure.significance import SPILLOVER
from keeptune.measure.statistics import bootstrap_interval
from keeptune.models.objectives import TokenObjective

GENERAL = "general text"
# A keep file is sampled to this many times the probe's size, and the surplus steers.
OVERSAMPLING = 1.5
# Of the steering prompts: the share of a behaviour's passes that may be lost, and the share that may spill.
_MOST_LOST, _MOST_SPILLED = 0.1, 0.02


def general_rows(encoder: Encoder, context_length: int, tokens: int) -> Probe:
    """Model-written steering rows, in about the mixture of the built-in probes."""
    items: list[Item] = []
    length = min(BUILTIN_LENGTH, context_length)
    for name in ("steering", "steering-chat") if encoder.template else ("steering",):
        with builtin_rows(name) as reader:
            items += file_probe(name, "keep", reader, encoder, length, tokens).items
    return Probe(GENERAL, "keep", items)


def split_steering_rows(probe: Probe, larger: Probe) -> tuple[Probe, Probe | None]:
    """The probe that verifies, and the rows that steer, given a `larger` sample of the same file.

    Where the file has no surplus, a third of the probe's own rows steer. Too small a file only verifies.
    """
    for verifying in probe.items, probe.items[: max(FEWEST_ITEMS, 2 * len(probe.items) // 3)]:
        taken = set[tuple[int, ...]]().union(*map(_windows, verifying))
        steering = [item for item in larger.items if taken.isdisjoint(_windows(item))]
        if len(steering) >= FEWEST_ITEMS // 2:
            return replace(probe, items=verifying), replace(larger, items=steering)
    return probe, None


def _windows(item: Item) -> set[tuple[int, ...]]:
    return {tuple(part.ids) for part in item.parts}


@dataclass(frozen=True)
class Drift:
    """The rise of loss on each set of steering rows, and as `bounds` that plus about one standard error."""

    changes: dict[str, float]
    bounds: dict[str, float]
    answers: dict[str, float] = field(default_factory=dict)  # the share that went wrong, by behaviour

    @property
    def excess(self) -> float:
        """The largest share of answers that went wrong, relative to what is allowed: above 1 is too many."""
        allowed = {SPILLOVER: _MOST_SPILLED}
        return max((share / allowed.get(name, _MOST_LOST) for name, share in self.answers.items()), default=0)

    @property
    def worst(self) -> float:
        return max(self.changes.values())

    @property
    def bound(self) -> float:
        return max(self.bounds.values())


class BehaviourDrift:
    """Measures how a chat model's answers to the steering prompts differ from those of `base`."""

    def __init__(
        self,
        encoder: Encoder,
        context_length: int,
        job: Sequence[Exchange],
        objective: TokenObjective,
        base: Any,
    ) -> None:
        self._eval = BehaviourEval.of(encoder, context_length, job, builtin_cases("steering-behaviour"))
        self._encoder, self._objective, self.cost = encoder, objective, self._eval.cost
        self._before = self._eval.answer(base, objective, encoder, keep_text=False)

    def read(self, model: Any) -> dict[str, float]:
        evaluation = self._eval
        after = evaluation.answer(model, self._objective, self._encoder, keep_text=False)
        behaviour = evaluation.summarise(evaluation.pair(self._before, after, keep_text=False))
        wrong = {}
        if behaviour:
            # One answer lost is within chance, however few prompts the behaviour has.
            wrong = {
                name: max(0.0, share.before - share.after - 1 / behaviour.prompts[name]) / share.before
                for name, share in behaviour.passed.items()
                if share.before
            }
        spill = evaluation.spillover(self._before, after, keep_text=False)
        return wrong | ({SPILLOVER: max(0.0, spill.after - spill.before)} if spill else {})


class DriftEval:
    """Measures how far a model has drifted from `base`, which is scored once and not kept."""

    def __init__(
        self,
        rows: Sequence[Probe],
        objective: TokenObjective,
        base: Any,
        behaviour: BehaviourDrift | None = None,
    ) -> None:
        self._rows, self._objective, self.behaviour = rows, objective, behaviour
        self._before = _totals(score(base, objective, rows))
        self.cost = sum(probe.cost for probe in rows) + (behaviour.cost if behaviour else 0)

    def read(self, model: Any, answers: bool = True) -> Drift:
        changes, bounds = {}, {}
        for name, (losses, tokens) in _totals(score(model, self._objective, self._rows)).items():
            rises = np.nan_to_num(losses - self._before[name][0], nan=1e9)
            changes[name] = float(rises.sum() / tokens.sum())
            bounds[name] = (changes[name] + bootstrap_interval(rises, tokens)[1]) / 2
        return Drift(changes, bounds, self.behaviour.read(model) if self.behaviour and answers else {})


def _totals(scores: Scores) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    return {
        name: (np.array([sum(item.losses) for item in items]), np.array([len(item.losses) for item in items]))
        for name, items in scores.items()
    }
