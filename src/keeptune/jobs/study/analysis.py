"""A study's runs gathered into arms, with means and intervals over seeds, and what predicts retention.

`arms(result)` is the way in: each arm has its `learned`, `retained` and `later` loss as a `Mean`.
`predictors` correlates the inspections' figures with retained loss, and `matches` sets ReLoRA against LoRA.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

from scipy import stats

from keeptune.jobs.study.records import ArmRun, StudyResult
from keeptune.measure.statistics import mean_estimate
from keeptune.runs.records import Estimate

LAST = -1
MATCHED_WITHIN = 0.1  # nats of later loss
_Item = TypeVar("_Item")
FEWEST_ARMS = 5  # with four, not even a perfect order reaches p < 0.05
LEARNED, RETAINED = "learned", "retained"
_EXACT_UP_TO = 7  # arms; beyond it, the usual approximation of the p-value is close enough
_RECIPE = "method", "lora", "lr", "settings"
Quality = Literal["distributed", "stable"]


class Mean(Estimate):
    """Over seeds. Its value is NaN where nothing was measured, or a seed diverged."""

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
        return Mean(value=math.nan, seeds=len(present))
    return Mean(**vars(mean_estimate(present)), seeds=len(present))


@dataclass(frozen=True, eq=False)
class ArmSummary:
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
    arms: list[ArmSummary]

    @property
    def stages(self) -> list[str]:
        return [stage.name for stage in self.arms[0].runs[0].stages]


def arms(result: StudyResult) -> list[ArmSummary]:
    """In the plan's order, named by the variables that vary."""
    groups = grouped(result.runs, lambda run: (run.values, run.retained, run.later))
    labels = names([runs[0].values for runs in groups])
    return [ArmSummary(name, runs, result.data) for name, runs in zip(labels, groups, strict=True)]


def facets(result: StudyResult) -> list[Facet]:
    """Here an arm's name leaves out what its whole facet shares."""
    found = []
    for group in grouped(arms(result), lambda arm: (arm.runs[0].retained, arm.runs[0].later)):
        if len(group) > 1:
            labels = names([arm.values for arm in group])
            group = [replace(arm, name=name) for arm, name in zip(group, labels, strict=True)]
        found.append(Facet(group[0].runs[0].retained, group[0].runs[0].later, group))
    return found


def ranked(among: Iterable[ArmSummary]) -> list[ArmSummary]:
    """Best first, by validation loss. Arms without one are left out, since the test rows must not choose."""
    usable = [arm for arm in among if arm.validation.known and arm.retained.known]
    return sorted(usable, key=lambda arm: arm.validation.value)


def matched(among: Iterable[ArmSummary]) -> list[ArmSummary]:
    """Those that learn the last stage about as well as any: an arm can retain more by learning it less."""
    later = {arm: arm.score(arm.runs[0].later, LAST, "validation_loss") for arm in among}
    known = {arm: loss.value for arm, loss in later.items() if loss.known}
    return [arm for arm, loss in known.items() if loss <= min(known.values()) + MATCHED_WITHIN]


def difference(arm: ArmSummary, other: ArmSummary, read: Callable[[ArmRun], float | None]) -> Mean:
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
        informative = [name for name in present if values[name] not in ({}, [], None)] or present
        labels.append(", ".join(f"{name}={spelled(values[name])}" for name in informative) or "default")
    return [label if labels.count(label) == 1 else f"{label} (arm {n})" for n, label in enumerate(labels, 1)]


def spelled(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}={spelled(part)}" for name, part in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(spelled, value)) + "]"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class Correlation:
    rho: float
    p_value: float


@dataclass(frozen=True)
class Predictor:
    name: str  # a figure of the taught stage's inspection, or LEARNED
    arms: int
    correlation: Correlation | None  # None with too few arms, or if either side is the same in all
    reference: Correlation | None  # that of learned loss, over the same arms


@dataclass(frozen=True)
class Contrast:
    """One figure, over the seeds that have it in both arms."""

    name: str  # a figure, LEARNED or RETAINED
    quality: Quality | None
    more_if: int  # the sign of a difference that means more of the quality
    relora: Mean
    lora: Mean
    difference: Mean

    @property
    def verdict(self) -> int:
        """1 if ReLoRA has more of the quality, -1 if less, and 0 if the seeds cannot tell."""
        return self.more_if * self.difference.sign


@dataclass(frozen=True)
class Match:
    relora: ArmSummary
    lora: ArmSummary
    tried: tuple[int, int]  # the arms of ReLoRA and of LoRA that these were chosen from
    contrasts: list[Contrast]


def spearman(xs: Sequence[float], ys: Sequence[float]) -> Correlation | None:
    if len(xs) < FEWEST_ARMS or len(set(xs)) == 1 or len(set(ys)) == 1:
        return None
    method = stats.PermutationMethod(n_resamples=math.inf) if len(xs) <= _EXACT_UP_TO else None
    found = stats.pearsonr(stats.rankdata(xs), stats.rankdata(ys), method=method)
    return Correlation(float(found.statistic), float(found.pvalue))


def predictors(facet: Facet) -> list[Predictor]:
    """Rank correlations with retained loss over the arms' means: learned loss, then the strongest figure."""
    scored = [arm for arm in facet.arms if arm.learned.known and arm.retained.known]

    def predictor(name: str, means: list[Mean]) -> Predictor:
        measured = [(arm, mean.value) for arm, mean in zip(scored, means, strict=True) if mean.known]
        retained = [arm.retained.value for arm, _ in measured]
        own = spearman([value for _, value in measured], retained)
        if name != LEARNED and len(measured) == len(scored):  # the exact test is slow, so it is not repeated
            return Predictor(name, len(measured), own, learned.correlation)
        reference = spearman([arm.learned.value for arm, _ in measured], retained)
        return Predictor(name, len(measured), own, reference)

    learned = predictor(LEARNED, [arm.learned for arm in scored])
    inspections = [run.taught.inspection for arm in facet.arms for run in arm.runs]
    names = dict.fromkeys(name for inspection in inspections if inspection for name in inspection.summary)
    figures = [predictor(name, [arm.figure(name, arm.taught) for arm in scored]) for name in names]
    figures.sort(key=lambda each: -abs(each.correlation.rho) if each.correlation else math.inf)
    return [learned, *figures]


def matches(facet: Facet) -> list[Match]:
    """The best ReLoRA arm against the best plain LoRA arm, wherever both ran in the same conditions."""
    candidates = [arm for arm in facet.arms if _kind(arm)]
    recipe = [name for name in varying([arm.values for arm in candidates]) if _is_recipe(name, candidates)]

    def conditions(arm: ArmSummary) -> object:
        run = arm.runs[0]
        # A variable's name proves nothing: `lr` may also set other stages' learning rate.
        others = [(stage.methods, stage.lora, stage.lr) for stage in run.stages if stage is not run.taught]
        return without(arm.values, recipe), others

    found = []
    for group in grouped(candidates, conditions):
        resetting, plain = ([arm for arm in group if _kind(arm) == kind] for kind in ("relora", "lora"))
        if resetting and plain:
            relora, lora = ((ranked(matched(side)) or ranked(side) or side)[0] for side in (resetting, plain))
            found.append(Match(relora, lora, (len(resetting), len(plain)), _contrasts(relora, lora)))
    return found


def _kind(arm: ArmSummary) -> str | None:
    taught = arm.runs[0].taught
    if not taught.steps:
        return None
    if "relora" in taught.methods:
        return "relora"
    return "lora" if taught.lora and taught.methods == ["plain"] else None


def _is_recipe(variable: str, among: list[ArmSummary]) -> bool:
    """Whether it says how the taught stage trains: by its usual name, or by matching that in every arm."""
    stages = [(arm.values.get(variable), arm.runs[0].taught) for arm in among]
    return variable in _RECIPE or all(
        value in (stage.lr, stage.lora, stage.methods, *stage.methods) for value, stage in stages
    )


def _contrasts(relora: ArmSummary, lora: ArmSummary) -> list[Contrast]:
    def contrast(
        name: str, quality: Quality | None, more_if: int, read: Callable[[ArmRun], float | None]
    ) -> Contrast:
        ours, theirs = ({run.seed for run in arm.runs if read(run) is not None} for arm in (relora, lora))
        one, two = (
            over_seeds(read(run) for run in arm.runs if run.seed in ours & theirs) for arm in (relora, lora)
        )
        return Contrast(name, quality, more_if, one, two, difference(relora, lora, read))

    taught = relora.taught
    found = [
        contrast(name, "distributed", 1, partial(figure, name=name, stage=taught))
        for name in ("effective_rank", "storage_spread", "update_spread")
    ]
    if len(relora.runs[0].stages) > 1:
        found += [
            contrast("cka", "stable", 1, partial(figure, name="cka", stage=LAST)),
            contrast("update_norm", "stable", -1, partial(figure, name="update_norm", stage=LAST)),
            contrast(RETAINED, "stable", -1, retained_loss),
        ]
    return [*found, contrast(LEARNED, None, -1, lambda run: score(run, run.retained, taught))]
