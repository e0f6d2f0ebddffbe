"""Testing a model on facts, and the figures of LAMA-CKL with their two controls."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import rankdata

from keeptune.inputs.encode import Encoder
from keeptune.inputs.facts import Fact
from keeptune.inputs.rows import Cloze
from keeptune.jobs.facts.records import NOT_TO_FORGET, STALE, TO_LEARN, WITHHELD, Peak, Reading
from keeptune.measure.probes import Probe, item_of
from keeptune.measure.scoring import score, targets_of
from keeptune.measure.statistics import bootstrap_interval
from keeptune.models.objectives import TokenObjective
from keeptune.runs.records import Estimate

Prompts = Callable[[Fact], Sequence[str]]


def descriptive(fact: Fact) -> Sequence[str]:
    return fact.prompts


def schematic(fact: Fact) -> Sequence[str]:
    return [fact.schematic]


class FactEval:
    """One teacher-forced pass. A fact counts by its best alias, and by the mean of its prompts."""

    def __init__(
        self, facts: Sequence[Fact], encoder: Encoder, length: int, prompts: Prompts = descriptive
    ) -> None:
        self._shapes = [(len(prompts(fact)), 1 + len(fact.aliases)) for fact in facts]
        clozes = (
            Cloze(one, answer)
            for fact in facts
            for one in prompts(fact)
            for answer in (fact.answer, *fact.aliases)
        )
        self._probe = Probe("facts", "learn", [item_of(cloze, 0, encoder, length) for cloze in clozes])

    def accuracies(self, model: Any, objective: TokenObjective) -> list[float]:
        """For each fact, the share of its answer's tokens that are the model's likeliest."""
        scores = score(model, objective, [self._probe])["facts"]
        right = (
            np.equal(one.likeliest, targets_of(item.parts[0]))
            for one, item in zip(scores, self._probe.items, strict=True)
        )
        return self._by_fact([float(tokens.mean()) for tokens in right], max)

    def losses(self, model: Any, objective: TokenObjective) -> list[float]:
        """For each fact, nats per answer token."""
        scores = score(model, objective, [self._probe])["facts"]
        return self._by_fact([fmean(one.losses) for one in scores], min)

    def _by_fact(self, values: list[float], best: Callable[[list[float]], float]) -> list[float]:
        each = iter(values)
        return [
            fmean(best([next(each) for _ in range(answers)]) for _ in range(prompts))
            for prompts, answers in self._shapes
        ]


def estimate(values: Sequence[float], less: Sequence[float] = (0.0,)) -> Estimate:
    """The mean of `values` less that of `less`. The two are different facts, so each is resampled alone."""
    return Estimate(value=fmean(values) - fmean(less), interval=bootstrap_interval(values, baseline=less))


def guesses(facts: Sequence[Fact]) -> list[float]:
    """1 for a fact if the commonest answer of its relation's other facts is right. Ties go by order."""
    answers: dict[str, dict[int, str]] = defaultdict(dict)
    for place, fact in enumerate(facts):
        answers[fact.relation][place] = fact.answer
    right = []
    for place, fact in enumerate(facts):
        others = Counter(answer for other, answer in answers[fact.relation].items() if other != place)
        right.append(float(max(others, key=others.__getitem__, default=None) == fact.answer))
    return right


def top(curve: Sequence[Reading]) -> Peak:
    """At the first epoch of highest accuracy."""
    return peak(curve, max(curve[1:], key=lambda reading: fmean(reading.accuracy[TO_LEARN])).epoch)


def best(curve: Sequence[Reading]) -> Peak:
    """At the first epoch of highest gain."""

    def lead(reading: Reading) -> float:
        return fmean(reading.accuracy[TO_LEARN]) - fmean(reading.accuracy[WITHHELD])

    return peak(curve, max(curve[1:], key=lead).epoch)


def peak(curve: Sequence[Reading], epoch: int) -> Peak:
    before, after = curve[0].accuracy, curve[epoch].accuracy
    learned, withheld = (np.subtract(after[name], before[name]).tolist() for name in (TO_LEARN, WITHHELD))
    return Peak(
        epoch=epoch,
        accuracy=estimate(after[TO_LEARN]),
        withheld=estimate(after[WITHHELD]),
        not_to_forget=estimate(after[NOT_TO_FORGET]),
        gain=estimate(learned, withheld),
        stale=estimate(after[STALE]) if STALE in after else None,
    )


def auroc(scores: Sequence[float], positive: Sequence[bool]) -> float | None:
    """The chance that a positive outranks a negative, with a tie as a half."""
    marked = np.asarray(positive, bool)
    count, others = int(marked.sum()), int((~marked).sum())
    if not (count and others):
        return None
    return float((rankdata(scores)[marked].sum() - count * (count + 1) / 2) / (count * others))
