"""A study's runs gathered into arms, with means and intervals over seeds.

`arms(result)` is the way in: each arm has its `learned`, `retained` and `later` loss as a `Mean`.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev
from typing import Any, TypeVar

from scipy.special import stdtrit

from keeptune.jobs.study.records import ArmRun, StudyResult

LAST = -1
MATCHED_WITHIN = 0.1  # nats of later loss
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Mean:
    value: float  # NaN where nothing was measured, or a seed diverged
    interval: tuple[float, float] | None  # 95%, by Student's t; one seed gives none
    seeds: int

    @property
    def known(self) -> bool:
        return math.isfinite(self.value)

    @property
    def sign(self) -> int:
        """The side of zero that the whole interval lies on, or 0."""
        return (self.interval[0] > 0) - (self.interval[1] < 0) if self.interval else 0


def over_seeds(values: Iterable[float | None]) -> Mean:
    """A None was not measured, and is left out. A diverged seed is not: that would flatter its arm."""
    present = [value for value in values if value is not None]
    if not present or not all(map(math.isfinite, present)):
        return Mean(math.nan, None, len(present))
    mean, count = fmean(present), len(present)
    if count == 1:
        return Mean(mean, None, 1)
    margin = float(stdtrit(count - 1, 0.975)) * stdev(present) / math.sqrt(count)
    return Mean(mean, (mean - margin, mean + margin), count)


@dataclass(frozen=True, eq=False)
class Arm:
    """The runs that differ only in their seed. Stages are indexed from 0, or `LAST`."""

    name: str
    runs: list[ArmRun]
    data: Collection[str]  # the study's data sets

    @property
    def values(self) -> dict[str, Any]:
        return self.runs[0].values

    @property
    def taught(self) -> int:
        return self.runs[0].taught.number - 1

    @cached_property
    def learned(self) -> Mean:
        return self.score(self.runs[0].retained, self.taught)

    @cached_property
    def retained(self) -> Mean:
        return self.score(self.runs[0].retained, LAST)

    @cached_property
    def later(self) -> Mean:
        return self.score(self.runs[0].later, LAST)

    @cached_property
    def validation(self) -> Mean:
        """Retained loss on the validation rows: the one to choose by."""
        return self.score(self.runs[0].retained, LAST, "validation_loss")

    @cached_property
    def seen(self) -> Mean:
        """Tokens of the retained probe's data set, up to the end of the taught stage."""
        probe = self.runs[0].retained
        return over_seeds(tokens_seen(run, probe, self.taught, self.data) for run in self.runs)

    def score(self, probe: str, stage: int, field: str = "loss") -> Mean:
        return over_seeds(score(run, probe, stage, field) for run in self.runs)

    def figure(self, name: str, stage: int) -> Mean:
        return over_seeds(figure(run, name, stage) for run in self.runs)


@dataclass(frozen=True)
class Facet:
    """The arms that share their probes. Losses on different probes are never compared."""

    retained: str
    later: str
    arms: list[Arm]

    @property
    def stages(self) -> list[str]:
        return [stage.name for stage in self.arms[0].runs[0].stages]


def arms(result: StudyResult) -> list[Arm]:
    """In the plan's order, named by the variables that vary."""
    groups = grouped(result.runs, lambda run: (run.values, run.retained, run.later))
    labels = names([runs[0].values for runs in groups])
    return [Arm(name, runs, result.data) for name, runs in zip(labels, groups, strict=True)]


def facets(result: StudyResult) -> list[Facet]:
    """Here an arm's name leaves out what its whole facet shares."""
    found = []
    for group in grouped(arms(result), lambda arm: (arm.runs[0].retained, arm.runs[0].later)):
        if len(group) > 1:
            labels = names([arm.values for arm in group])
            group = [replace(arm, name=name) for arm, name in zip(group, labels, strict=True)]
        found.append(Facet(group[0].runs[0].retained, group[0].runs[0].later, group))
    return found


def ranked(among: Iterable[Arm]) -> list[Arm]:
    """Best first, by validation loss. Arms without one are left out, since the test rows must not choose."""
    usable = [arm for arm in among if arm.validation.known and arm.retained.known]
    return sorted(usable, key=lambda arm: arm.validation.value)


def matched(among: Iterable[Arm]) -> list[Arm]:
    """Those that learn the last stage about as well as any. A high rate can buy retention at its cost."""
    later = {arm: arm.score(arm.runs[0].later, LAST, "validation_loss") for arm in among}
    known = {arm: loss.value for arm, loss in later.items() if loss.known}
    return [arm for arm, loss in known.items() if loss <= min(known.values()) + MATCHED_WITHIN]


def difference(arm: Arm, other: Arm, read: Callable[[ArmRun], float | None]) -> Mean:
    """`arm` minus `other`, paired over the seeds that both have."""
    theirs = {run.seed: read(run) for run in other.runs}
    pairs = [(read(run), theirs.get(run.seed)) for run in arm.runs]
    return over_seeds(one - two for one, two in pairs if one is not None and two is not None)


def score(run: ArmRun, probe: str, stage: int, field: str = "loss") -> float | None:
    standing = run.stages[stage].probes.get(probe)
    return getattr(standing, field) if standing else None


def retained_loss(run: ArmRun) -> float | None:
    return score(run, run.retained, LAST)


def figure(run: ArmRun, name: str, stage: int) -> float | None:
    inspection = run.stages[stage].inspection
    return inspection.summary.get(name) if inspection else None


def tokens_seen(run: ArmRun, probe: str, stage: int, data: Collection[str]) -> int | None:
    """Of the data set that a probe is named after, up to the end of a stage. None if there is no such set."""
    if probe not in data and not any(probe in each.tokens for each in run.stages):
        return None
    return sum(each.tokens.get(probe, 0) for each in run.stages[: stage + 1])


def grouped(items: Iterable[_Item], key: Callable[[_Item], object]) -> list[list[_Item]]:
    """By equality, in order of appearance: a variable may be a list or a table, which has no hash."""
    keys: list[object] = []
    groups: list[list[_Item]] = []
    for item in items:
        if (mine := key(item)) not in keys:
            keys.append(mine)
            groups.append([])
        groups[keys.index(mine)].append(item)
    return groups


def without(values: Mapping[str, Any], left_out: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in left_out}


def varying(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    variables = dict.fromkeys(name for values in settings for name in values)
    return [name for name in variables if any(each.get(name) != settings[0].get(name) for each in settings)]


def names(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """A distinct name for each. An empty list or table says nothing, and is left out where it can be."""
    variables = varying(settings)
    if len(settings) == 1:
        return ["the only arm"]
    labels = []
    for values in settings:
        present = [name for name in variables if name in values]
        telling = [name for name in present if values[name] not in ({}, [], None)] or present
        labels.append(", ".join(f"{name}={spelled(values[name])}" for name in telling) or "default")
    return [label if labels.count(label) == 1 else f"{label} (arm {n})" for n, label in enumerate(labels, 1)]


def spelled(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}={spelled(part)}" for name, part in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(spelled, value)) + "]"
    return f"{value:.12g}" if isinstance(value, float) else str(value)
