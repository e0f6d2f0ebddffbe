"""What goes with resisting later training: figures that predict it, and ReLoRA set against LoRA."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from scipy import stats

from keeptune.jobs.study.arms import (
    LAST,
    Arm,
    Facet,
    Mean,
    difference,
    figure,
    grouped,
    matched,
    over_seeds,
    ranked,
    retained_loss,
    score,
    varying,
    without,
)
from keeptune.jobs.study.records import ArmRun

FEWEST_ARMS = 5  # with four, not even a perfect order reaches p < 0.05
LEARNED, RETAINED = "learned", "retained"
_EXACT_UP_TO = 7  # arms; beyond it, the usual approximation of the p-value is close enough
_RECIPE = "method", "lora", "lr", "settings"

Quality = Literal["distributed", "stable"]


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
    relora: Arm
    lora: Arm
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
        having = [(arm, mean.value) for arm, mean in zip(scored, means, strict=True) if mean.known]
        retained = [arm.retained.value for arm, _ in having]
        own = spearman([value for _, value in having], retained)
        if name != LEARNED and len(having) == len(scored):
            return Predictor(name, len(having), own, learned.correlation)
        reference = spearman([arm.learned.value for arm, _ in having], retained)
        return Predictor(name, len(having), own, reference)

    learned = predictor(LEARNED, [arm.learned for arm in scored])
    inspections = [run.taught.inspection for arm in facet.arms for run in arm.runs]
    names = dict.fromkeys(name for inspection in inspections if inspection for name in inspection.summary)
    figures = [predictor(name, [arm.figure(name, arm.taught) for arm in scored]) for name in names]
    figures.sort(key=lambda each: -abs(each.correlation.rho) if each.correlation else math.inf)
    return [learned, *figures]


def matches(facet: Facet) -> list[Match]:
    """The best ReLoRA arm against the best plain LoRA arm, wherever both ran in the same circumstances."""
    entrants = [arm for arm in facet.arms if _kind(arm)]
    recipe = [name for name in varying([arm.values for arm in entrants]) if _is_recipe(name, entrants)]

    def circumstances(arm: Arm) -> object:
        run = arm.runs[0]
        # A variable's name proves nothing: `lr` may set the rate of other stages too.
        others = [(stage.methods, stage.lora, stage.lr) for stage in run.stages if stage is not run.taught]
        return without(arm.values, recipe), others

    found = []
    for group in grouped(entrants, circumstances):
        resetting, plain = ([arm for arm in group if _kind(arm) == kind] for kind in ("relora", "lora"))
        if resetting and plain:
            relora, lora = ((ranked(matched(side)) or ranked(side) or side)[0] for side in (resetting, plain))
            found.append(Match(relora, lora, (len(resetting), len(plain)), _contrasts(relora, lora)))
    return found


def _kind(arm: Arm) -> str | None:
    taught = arm.runs[0].taught
    if not taught.steps:
        return None
    if "relora" in taught.methods:
        return "relora"
    return "lora" if taught.lora and taught.methods == ["plain"] else None


def _is_recipe(variable: str, among: list[Arm]) -> bool:
    """Whether it says how the taught stage trains: by its usual name, or by matching that in every arm."""
    stages = [(arm.values.get(variable), arm.runs[0].taught) for arm in among]
    return variable in _RECIPE or all(
        value in (stage.lr, stage.lora, stage.methods, *stage.methods) for value, stage in stages
    )


def _contrasts(relora: Arm, lora: Arm) -> list[Contrast]:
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
