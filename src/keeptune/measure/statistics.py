"""Estimates with intervals, and paired statistics as pure functions of the stored per-item scores."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, ndtri, stdtrit

from keeptune.measure.probes import FEWEST_ITEMS, Probe
from keeptune.runs.records import Accuracy, Estimate, Flips, ItemScore, ProbeResult, Role, Survival

_RESAMPLES = 2000
_PARTS = 20  # of the resamples, drawn one after another to bound the memory
_FEWEST_TOKENS = 20
_LEAST_TOTAL = 1e-9


def mean_estimate(values: Sequence[float]) -> Estimate:
    """The mean of independent runs, such as seeds, with its interval by Student's t."""
    mean, count = fmean(values), len(values)
    if count == 1:
        return Estimate(value=mean)
    margin = float(stdtrit(count - 1, 0.975) * (np.std(values, ddof=1) / np.sqrt(count)))
    return Estimate(value=mean, interval=(mean - margin, mean + margin))


def bootstrap_interval(
    values: ArrayLike, weights: ArrayLike | None = None, baseline: ArrayLike | None = None
) -> tuple[float, float]:
    """95% percentile bootstrap of the sum of `values` over that of `weights`, which by default is the mean.

    Rows are resampled whole, since the tokens of one row rise and fall together. The mean of `baseline` is
    subtracted; those are other rows, so they are resampled independently.
    """
    generator = np.random.default_rng(0)

    def resampled(above: np.ndarray, weights: ArrayLike | None = None) -> np.ndarray:
        below = np.ones(len(above)) if weights is None else np.asarray(weights)
        shape = _RESAMPLES // _PARTS, len(above)
        draws = (generator.integers(len(above), size=shape) for _ in range(_PARTS))
        # A resample with no gain belongs in a tail: dividing by its negative total would flip its sign.
        return np.array([above[rows].sum(1) / below[rows].sum(1).clip(min=_LEAST_TOTAL) for rows in draws])

    ratios = resampled(np.asarray(values), weights)
    if baseline is not None:
        ratios -= resampled(np.asarray(baseline))
    low, high = np.quantile(ratios, [0.025, 0.975])
    return float(low), float(high)


def summarise(items: Sequence[ItemScore], role: Role, builtin: bool = False) -> ProbeResult:
    tokens = np.array([len(item.loss_before) for item in items])
    before = np.array([sum(item.loss_before) for item in items])
    after = np.array([sum(item.loss_after) for item in items])
    tops = (pair for item in items for pair in zip(item.top_before, item.top_after, strict=True))
    answers = [(item.right_before, bool(item.right_after)) for item in items if item.right_before is not None]
    # The standard error is over tokens: resampling rows would take the ruin of one row in ten for chance.
    changes = np.concatenate([np.subtract(item.loss_after, item.loss_before) for item in items])
    return ProbeResult(
        role=role,
        builtin=builtin,
        items=len(items),
        tokens=int(tokens.sum()),
        loss_before=float(before.sum() / tokens.sum()),
        loss_after=float(after.sum() / tokens.sum()),
        change_interval=bootstrap_interval(after - before, tokens),
        thin=len(items) < FEWEST_ITEMS or int(tokens.sum()) < _FEWEST_TOKENS,
        standard_error=float(changes.std() / np.sqrt(len(changes))),
        token_flips=count_flips(tops),
        accuracy=paired_accuracy(answers),
    )


def summarise_probes(
    probes: Sequence[Probe], items: Sequence[ItemScore]
) -> tuple[dict[str, ProbeResult], ProbeResult | None]:
    """The figures of each probe, and of the built-in ones pooled."""
    results = {}
    for probe in probes:
        result = summarise([item for item in items if item.probe == probe.name], probe.role, probe.builtin)
        coverage = {"skipped": probe.unmeasured, "read_to": probe.read_to}
        results[probe.name] = result.model_copy(update=coverage)
    pooled = [item for item in items if results[item.probe].builtin]
    return results, summarise(pooled, "keep", builtin=True) if pooled else None


def survival(items: Sequence[ItemScore]) -> Survival:
    """How much of the gain a stress run left. Undefined unless the gain is clearly above zero."""
    tuned = summarise(items, "learn")
    gained = np.array([sum(item.loss_before) - sum(item.loss_after) for item in items])
    left = np.array([sum(item.loss_before) - sum(item.loss_stressed) for item in items])
    answers = [
        (item.right_after, bool(item.right_stressed)) for item in items if item.right_after is not None
    ]
    return Survival(
        loss_base=tuned.loss_before,
        loss_tuned=tuned.loss_after,
        loss_stressed=sum(sum(item.loss_stressed) for item in items) / tuned.tokens,
        share=float(left.sum() / gained.sum()) if tuned.improved else None,
        share_interval=bootstrap_interval(left, gained) if tuned.improved and len(items) > 1 else None,
        accuracy_base=tuned.accuracy.before if tuned.accuracy else None,
        accuracy=paired_accuracy(answers),
    )


def count_flips(pairs: Iterable[tuple[bool, bool]]) -> Flips:
    changed = [before for before, after in pairs if before != after]
    return Flips(right_to_wrong=sum(changed), wrong_to_right=len(changed) - sum(changed))


def mcnemar(flips: Flips) -> float:
    """The exact two-sided p-value of flips being as likely one way as the other."""
    counts = flips.right_to_wrong, flips.wrong_to_right
    return min(1.0, 2 * float(bdtr(min(counts), sum(counts), 0.5))) if any(counts) else 1.0


def flips_interval(flips: Flips, rows: int) -> tuple[float, float]:
    """The 95% interval of the change in the share of right rows, by Bonett and Price (2012).

    A bootstrap would claim certainty where no row flipped, or all did, however few the rows.
    """
    lost, won = ((count + 1) / (rows + 2) for count in (flips.right_to_wrong, flips.wrong_to_right))
    margin = float(ndtri(0.975) * np.sqrt((won + lost - (won - lost) ** 2) / (rows + 2)))
    return max(-1.0, won - lost - margin), min(1.0, won - lost + margin)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction, which bounds the chance of any false finding among all the tests."""
    order = np.argsort(p_values, kind="stable")
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)].tolist()


def paired_accuracy(pairs: Sequence[tuple[bool, bool]]) -> Accuracy | None:
    if not pairs:
        return None
    flips = count_flips(pairs)
    before, after = np.mean(pairs, axis=0)
    return Accuracy(before=float(before), after=float(after), flips=flips, p_value=mcnemar(flips))
