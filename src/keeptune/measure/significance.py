"""Which changes count as forgetting, given how many are tested: of accuracies, behaviours and perplexity."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from scipy.special import ndtri

from keeptune.measure.statistics import holm
from keeptune.runs.records import (
    BEHAVIOURS,
    SIGNIFICANCE,
    Accuracy,
    Behaviour,
    ProbeResult,
    Result,
    Spillover,
    TaskResult,
    TaskScore,
)

SPILLOVER = "spill-over"
SPILLOVER_LABEL = "of unrelated prompts get the job's kind of answer"
_FEWEST_FLIPS = 6  # fewer are never significant, even if all go one way
R = TypeVar("R", ProbeResult, TaskResult)

BUILTIN_SET = "the built-in set"
_MOST_SKIPPED = 0.2
# Forgetting is uneven: the built-in set's worst probe rises about this many times more than the set.
_UNEVEN = 3
_LEAST_GAIN = 0.001  # nats; less would not show in a percentage


@dataclass(frozen=True)
class Regression:
    """A rate that is tested for getting worse: an accuracy, a behaviour's pass rate, or spill-over."""

    what: str  # its name in a sentence
    label: str  # the words that follow its figures
    share: Accuracy | Spillover
    behavioural: bool = True  # it concerns the model's behaviour, not its knowledge

    @property
    def size(self) -> float:
        return abs(self.share.after - self.share.before)

    def __str__(self) -> str:
        share = self.share
        moved = "fell" if share.after < share.before else "rose"
        return f"{self.what} {moved} from {share.before:.0%} to {share.after:.0%} ({p_text(share.p)})"


def _could_be_significant(share: Accuracy, behavioural: bool) -> bool:
    """A test that cannot be significant adds no false findings, so Holm's method need not count it.

    Behaviours have few prompts and cannot be given more, so for them the number of flips is checked too.
    """
    flips = share.flips.right_to_wrong + share.flips.wrong_to_right
    return flips >= _FEWEST_FLIPS if behavioural else share.before > 0


def p_text(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


@dataclass(frozen=True)
class AnswerMetrics:
    """Everything measured from a model's answers, beside the probes' losses."""

    task: TaskScore | None = None
    spillover: Spillover | None = None
    behaviour: Behaviour | None = None
    reasoning: Accuracy | None = None
    lm_eval: Mapping[str, TaskResult] = field(default_factory=dict)

    @classmethod
    def of(cls, result: Result) -> "AnswerMetrics":
        return cls(result.task, result.spillover, result.behaviour, result.reasoning, result.lm_eval)

    def corrected(self, probes: Mapping[str, ProbeResult]) -> tuple["AnswerMetrics", dict[str, ProbeResult]]:
        """A copy of this and of `probes`, with every p-value corrected for the number of tests.

        Behaviour is corrected apart from knowledge, or many keep files would hide the loss of a behaviour.
        Spill-over is not corrected: chance flips a behaviour either way, but does not give the job's answer.
        """
        found: dict[int, float] = {}
        for behavioural in True, False:
            rates = (test.share for test in self._tests(probes) if test.behavioural == behavioural)
            shares = [
                one for one in rates if isinstance(one, Accuracy) and _could_be_significant(one, behavioural)
            ]
            found |= zip(map(id, shares), holm([share.p_value for share in shares]), strict=True)

        def fixed(share: Accuracy | None) -> Any:
            return share.model_copy(update={"p_corrected": found.get(id(share))}) if share else share

        def each(results: Mapping[str, R]) -> dict[str, R]:
            return {
                name: one.model_copy(update={"accuracy": fixed(one.accuracy)})
                for name, one in results.items()
            }

        behaviour = self.behaviour
        if behaviour:
            passed = {name: fixed(share) for name, share in behaviour.passed.items()}
            behaviour = behaviour.model_copy(update={"passed": passed})
        corrected = AnswerMetrics(
            self.task, self.spillover, behaviour, fixed(self.reasoning), each(self.lm_eval)
        )
        return corrected, each(probes)

    def regressions(self, probes: Mapping[str, ProbeResult]) -> list[Regression]:
        """The significant regressions, the largest first."""
        return [fall for fall in self._worse(probes) if fall.share.significant]

    def possible_falls(self, probes: Mapping[str, ProbeResult]) -> list[Regression]:
        """The regressions that are significant only before the correction."""
        return [fall for fall in self._worse(probes) if fall.share.p_value < SIGNIFICANCE <= fall.share.p]

    def _worse(self, probes: Mapping[str, ProbeResult]) -> list[Regression]:
        tests = self._tests(probes)
        worse = [one for one in tests if (one.share.after > one.share.before) == (one.what == SPILLOVER)]
        return sorted(worse, key=lambda fall: -fall.size)

    def _tests(self, probes: Mapping[str, ProbeResult]) -> list[Regression]:
        """Every rate that is tested, whether it got worse or not."""
        accuracies = {name: probe.accuracy for name, probe in probes.items() if probe.role == "keep"}
        tasks = {name: task for name, task in self.lm_eval.items() if not task.group}
        accuracies |= {f"the task {name}": task.accuracy for name, task in tasks.items()}
        tests = [Regression(SPILLOVER, SPILLOVER_LABEL, self.spillover)] if self.spillover else []
        tests += [
            Regression(f"accuracy on {name}", f"accuracy on {name}", share, behavioural=False)
            for name, share in accuracies.items()
            if share
        ]
        passed = self.behaviour.passed if self.behaviour else {}
        tests += [
            Regression(
                f"the share of answers that {BEHAVIOURS[name]}", f"of answers {BEHAVIOURS[name]}", share
            )
            for name, share in passed.items()
        ]
        if self.reasoning:
            tests.append(
                Regression("the share of answers with reasoning", "of answers have reasoning", self.reasoning)
            )
        return tests


@dataclass(frozen=True)
class Gate:
    """A probe that perplexity is judged on: a keep file, the built-in set, or one probe of that set."""

    name: str
    probe: ProbeResult
    part: bool  # it is one probe of the built-in set
    wholes: int  # the number of gates that are not such parts
    tests: int  # the number of all gates

    @property
    def incomplete(self) -> bool:
        """So much of its file could not be measured that the rest does not represent it."""
        return self.probe.skipped > _MOST_SKIPPED

    def clearly_above(self, limit: float) -> bool:
        return self._exceeds(limit, SIGNIFICANCE / 2 / self.tests)

    def forgot(self, limit: float) -> bool:
        """A built-in probe may have 50 tokens and cannot be enlarged, so its estimate alone is not enough."""
        if self.part:
            return self.clearly_above(_UNEVEN * limit)
        return self.probe.perplexity_change > limit and self.clearly_above(0)

    def over(self, limit: float) -> bool:
        """A single gate is judged by its estimate. The largest of many is allowed what chance adds to it."""
        return self.forgot(limit) or (not self.part and self._exceeds(limit, 0.5 / self.wholes))

    def counts(self, limit: float) -> bool:
        """Whether its interval has to be within a bound."""
        return not self.part or (self.probe.perplexity_change > _UNEVEN * limit and self.clearly_above(0))

    def _exceeds(self, limit: float, chance: float) -> bool:
        probe, error = self.probe, self.probe.standard_error
        if error is None:
            error = (probe.change - probe.change_interval[0]) / ndtri(0.975)
        return bool(probe.change + ndtri(chance) * error > math.log1p(limit))


def gates_of(probes: Mapping[str, ProbeResult], builtin: ProbeResult | None) -> list[Gate]:
    """Each keep file, the built-in set with and without its gains, and each of its probes."""
    kept = {name: probe for name, probe in probes.items() if probe.role == "keep"}
    wholes = {name: probe for name, probe in kept.items() if not probe.builtin}
    if builtin:
        wholes[BUILTIN_SET] = builtin
        gains = (-probe.change * probe.tokens for probe in kept.values() if probe.builtin and probe.improved)
        if (gain := sum(gains) / builtin.tokens) >= _LEAST_GAIN:
            low, high = builtin.change_interval
            update = {"loss_after": builtin.loss_after + gain, "change_interval": (low + gain, high + gain)}
            wholes[f"{BUILTIN_SET} without its gains"] = builtin.model_copy(update=update)
    every = wholes | kept
    return [Gate(name, probe, name not in wholes, len(wholes), len(every)) for name, probe in every.items()]
