"""Paired statistics, as pure functions of the stored per-item scores."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import bdtr

from keeptune.measure.probes import FEWEST_ITEMS, Probe
from keeptune.runs.records import Accuracy, Flips, ItemScore, ProbeResult, Role

_RESAMPLES = 2000
_PARTS = 20  # of the resamples, drawn one after another to bound the memory
_FEWEST_TOKENS = 20


def summarise(items: Sequence[ItemScore], role: Role, builtin: bool = False) -> ProbeResult:
    tokens = np.array([len(item.loss_before) for item in items])
    before = np.array([sum(item.loss_before) for item in items])
    after = np.array([sum(item.loss_after) for item in items])
    tops = (pair for item in items for pair in zip(item.top_before, item.top_after, strict=True))
    answers = [(item.right_before, bool(item.right_after)) for item in items if item.right_before is not None]
    return ProbeResult(
        role=role,
        builtin=builtin,
        items=len(items),
        tokens=int(tokens.sum()),
        loss_before=float(before.sum() / tokens.sum()),
        loss_after=float(after.sum() / tokens.sum()),
        change_interval=paired_interval(after - before, tokens),
        thin=len(items) < FEWEST_ITEMS or int(tokens.sum()) < _FEWEST_TOKENS,
        token_flips=count_flips(tops),
        accuracy=paired_accuracy(answers),
    )


def summarise_probes(
    probes: Sequence[Probe], items: Sequence[ItemScore]
) -> tuple[dict[str, ProbeResult], ProbeResult | None]:
    """The figures of each probe, and of the built-in ones pooled."""
    results = {
        probe.name: summarise([item for item in items if item.probe == probe.name], probe.role, probe.builtin)
        for probe in probes
    }
    pooled = [item for item in items if results[item.probe].builtin]
    return results, summarise(pooled, "keep", builtin=True) if pooled else None


def paired_interval(changes: np.ndarray, tokens: np.ndarray) -> tuple[float, float]:
    """95% percentile bootstrap of total change over total tokens.

    It resamples rows, since the tokens of one row rise and fall together.
    """
    generator = np.random.default_rng(0)
    shape = _RESAMPLES // _PARTS, len(changes)
    draws = (generator.integers(len(changes), size=shape) for _ in range(_PARTS))
    low, high = np.quantile([changes[rows].sum(1) / tokens[rows].sum(1) for rows in draws], [0.025, 0.975])
    return float(low), float(high)


def count_flips(pairs: Iterable[tuple[bool, bool]]) -> Flips:
    changed = [before for before, after in pairs if before != after]
    return Flips(right_to_wrong=sum(changed), wrong_to_right=len(changed) - sum(changed))


def mcnemar(flips: Flips) -> float:
    """The exact two-sided p-value of flips being as likely one way as the other."""
    counts = flips.right_to_wrong, flips.wrong_to_right
    return min(1.0, 2 * float(bdtr(min(counts), sum(counts), 0.5))) if any(counts) else 1.0


def paired_accuracy(pairs: Sequence[tuple[bool, bool]]) -> Accuracy | None:
    if not pairs:
        return None
    flips = count_flips(pairs)
    before, after = np.mean(pairs, axis=0)
    return Accuracy(before=float(before), after=float(after), flips=flips, p_value=mcnemar(flips))
