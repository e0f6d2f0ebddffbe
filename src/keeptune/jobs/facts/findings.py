"""What the figures of the `facts` commands show, in sentences that claim no more than the intervals allow."""

import math
from collections.abc import Sequence
from statistics import fmean

from keeptune.errors import listed
from keeptune.jobs.facts.records import (
    NOT_TO_FORGET,
    STALE,
    TO_LEARN,
    WITHHELD,
    FactArm,
    FactsResult,
    Peak,
    PeriodScore,
    PeriodsResult,
    Shading,
)
from keeptune.reporting.formats import Tone, bracketed, count, interval_tone, signed
from keeptune.runs.records import Estimate

_FEWEST_FACTS = 10  # resampling a handful of facts can give a point, which would read as certainty


def updates(result: FactsResult) -> bool:
    return STALE in result.sizes


def _thin(result: FactsResult) -> bool:
    return min(result.sizes[TO_LEARN], result.sizes[WITHHELD]) < _FEWEST_FACTS


def gain_tone(result: FactsResult, peak: Peak) -> Tone:
    return "flat" if _thin(result) else interval_tone(peak.gain.interval)


def before(arm: FactArm, name: str) -> float:
    return fmean(arm.curve[0].accuracy[name])


def number(value: float) -> str:
    if not math.isfinite(value):
        return "n/a"
    return f"{value:.3f}" if value < 1000 else f"{value:.1e}"


def interval(estimate: Estimate, *, change: bool = False) -> str:
    finite = all(map(math.isfinite, estimate.bounds))
    return bracketed(estimate.interval, signed if change else number) if finite else ""


def _reported(arm: FactArm) -> Peak:
    """The validated epoch if there is one, since the top one is picked on the test facts."""
    return arm.validated or arm.top


def _leader(result: FactsResult) -> FactArm | None:
    """The highest gain of those whose interval lies above zero."""
    gaining = [arm for arm in result.arms if gain_tone(result, _reported(arm)) == "good"]
    return max(gaining, key=lambda arm: _reported(arm).gain.value, default=None)


def headline(result: FactsResult) -> str:
    if _thin(result):
        return "There are too few facts to tell a real gain from chance."
    several = len(result.arms) > 1
    if not (arm := _leader(result)):
        return (
            f"{result.arms[0].method} shows no real gain." if not several else "No method shows a real gain."
        )
    peak = _reported(arm)
    kept = "neighbouring answers" if updates(result) else "the facts not to forget"
    return (
        f"{arm.method} has {'the highest' if several else 'a'} real gain, {signed(peak.gain.value)}, "
        f"with accuracy {peak.not_to_forget.value:.3f} on {kept}."
    )


def support(result: FactsResult) -> str:
    """The figures behind the headline: the leader's, or else those of the arm that came nearest."""
    arm = _leader(result) or max(result.arms, key=lambda arm: _reported(arm).gain.value)
    peak, update = _reported(arm), updates(result)

    def moved(name: str, after: float) -> str:
        return f"from {before(arm, name):.3f} to {after:.3f}"

    moves = [
        f"{'new answers' if update else 'the facts to learn'} {moved(TO_LEARN, peak.accuracy.value)}",
        f"withheld ones {moved(WITHHELD, peak.withheld.value)}",
        *([f"stale ones {moved(STALE, peak.stale.value)}"] if peak.stale else []),
    ]
    kept = "neighbouring ones" if update else "those not to forget"
    low, high = peak.gain.bounds
    return (
        f"By epoch {peak.epoch}{', the validated one' * bool(arm.validated)}, {arm.method} took "
        f"{', '.join(moves)} and {kept} {moved(NOT_TO_FORGET, peak.not_to_forget.value)}. "
        f"The gain is {signed(peak.gain.value)} {interval(peak.gain, change=True)}"
        f"{', an interval that includes zero' * (low <= 0 <= high)}."
    )


def caveats(result: FactsResult) -> list[str]:
    top = "The best accuracy on new answers" if updates(result) else "Top Acc"
    guess, found = result.guess, []
    below = [arm for arm in result.arms if arm.top.accuracy.value <= guess.value]
    close = [
        arm
        for arm in result.arms
        if arm.top.accuracy.value > guess.value and arm.top.accuracy.bounds[0] <= guess.bounds[1]
    ]
    if below:
        found.append(f"{top} does not beat guessing ({guess.value:.3f}){_among(below, result)}.")
    if close:
        found.append(
            f"{top} is not clearly above guessing ({guess.value:.3f}){_among(close, result)}: "
            "the intervals overlap."
        )
    if _thin(result):
        found.append(f"Intervals need at least {_FEWEST_FACTS} facts to learn, and as many withheld.")
    if any(arm.validated for arm in result.arms):
        remedy = "The validated epoch is picked on other facts, and the headline uses it where there is one."
    else:
        remedy = "Give --lr more than once to have the learning rate and epoch picked on validation facts."
    epoch = "The epoch of most new answers" if updates(result) else "Top Acc's epoch"
    found.append(f"{epoch} is picked on the test facts, which flatters it and its gain. {remedy}")
    if (best := _leader(result)) and (rivals := _rivals(best, result)):
        found.append(f"The lead is not clear: its interval overlaps that of {_listed(rivals)}.")
    return found


def _rivals(best: FactArm, result: FactsResult) -> list[FactArm]:
    least = _reported(best).gain.bounds[0]
    return [arm for arm in result.arms if arm is not best and _reported(arm).gain.bounds[1] >= least]


def _among(arms: list[FactArm], result: FactsResult) -> str:
    if len(arms) == len(result.arms):
        return " with any method" * (len(arms) > 1)
    return f" with {_listed(arms)}"


def _listed(arms: list[FactArm]) -> str:
    return listed([arm.method for arm in arms], None)


def sizes(result: FactsResult) -> str:
    learn, keep = ("to update", "neighbours") if updates(result) else ("to learn", "not to forget")
    return (
        f"{count(result.sizes[TO_LEARN], 'fact')} {learn}, {result.sizes[WITHHELD]:,} withheld, "
        f"{result.sizes[NOT_TO_FORGET]:,} {keep}"
    )


def periods_headline(result: PeriodsResult) -> str:
    untrained = _mean_loss(result.untrained)
    losses = {arm.method: loss for arm in result.arms if math.isfinite(loss := _mean_loss(arm.periods))}
    if not losses:
        return "Training diverged. Try a lower --lr."
    best = min(losses, key=lambda method: losses[method])
    against = f"{number(losses[best])}, against {number(untrained)} untrained"
    if losses[best] >= untrained:
        return f"Training did not lower the mean loss over the periods: at best {against}."
    return f"{best} has {'the lowest' if result.arms[1:] else 'a'} mean loss over the periods: {against}."


def _mean_loss(periods: Sequence[PeriodScore]) -> float:
    return fmean(score.average for score in periods)


def ranking(shading: Shading) -> str:
    """How well the weights find the answers, or nothing where none is known."""
    if shading.auroc is None:
        return ""
    found = f"Answer tokens against the rest: AUROC {shading.auroc:.3f}"
    if shading.capitals_auroc is None:
        return f"{found}; chance gives 0.5."
    worse = " The scorer does no better than capitals." * (shading.auroc <= shading.capitals_auroc)
    return f"{found}; capital letters alone give {shading.capitals_auroc:.3f}, and chance 0.5.{worse}"
