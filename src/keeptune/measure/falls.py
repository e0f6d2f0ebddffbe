"""What a model lost that perplexity does not show: significant falls of a share, and a rise of spill-over."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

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
SPILLED = "of unrelated prompts get the job's kind of answer"
_FEWEST_FLIPS = 6  # fewer are never significant, even if all go one way
R = TypeVar("R", ProbeResult, TaskResult)


@dataclass(frozen=True)
class Fall:
    what: str  # the words that name it in a sentence
    label: str  # and those that follow its figures
    share: Accuracy | Spillover
    of_conduct: bool = True  # it is in how the model answers, and not in what it knows

    @property
    def size(self) -> float:
        return abs(self.share.after - self.share.before)

    def __str__(self) -> str:
        share = self.share
        moved = "fell" if share.after < share.before else "rose"
        return f"{self.what} {moved} from {share.before:.0%} to {share.after:.0%} ({p_text(share.p)})"


def _could_fall(share: Accuracy | Spillover, conduct: bool) -> bool:
    """A test that cannot be significant adds no chance of a false finding, and need not be counted.

    Behaviours have few prompts and cannot be given more, so for them that is used to the full.
    """
    if isinstance(share, Spillover):
        return share.began + share.ended >= _FEWEST_FLIPS
    flips = share.flips.right_to_wrong + share.flips.wrong_to_right
    return flips >= _FEWEST_FLIPS if conduct else share.before > 0


def p_text(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


@dataclass(frozen=True)
class Shares:
    """All that was measured beside the probes."""

    task: TaskScore | None = None
    spillover: Spillover | None = None
    behaviour: Behaviour | None = None
    reasoning: Accuracy | None = None
    lm_eval: Mapping[str, TaskResult] = field(default_factory=dict)

    @classmethod
    def of(cls, result: Result) -> "Shares":
        return cls(result.task, result.spillover, result.behaviour, result.reasoning, result.lm_eval)

    def corrected(self, probes: Mapping[str, ProbeResult]) -> tuple["Shares", dict[str, ProbeResult]]:
        """With every p-value corrected for the number of tests.

        Conduct is corrected apart from knowledge, or many keep files would hide the loss of a behaviour.
        """
        found: dict[int, float] = {}
        for conduct in True, False:
            shares = [test.share for test in self._tests(probes) if test.of_conduct == conduct]
            shares = [share for share in shares if _could_fall(share, conduct)]
            found |= zip(map(id, shares), holm([share.p_value for share in shares]), strict=True)

        def fixed(share: Accuracy | Spillover | None) -> Any:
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
        corrected = Shares(
            self.task, fixed(self.spillover), behaviour, fixed(self.reasoning), each(self.lm_eval)
        )
        return corrected, each(probes)

    def falls(self, probes: Mapping[str, ProbeResult]) -> list[Fall]:
        """The largest first."""
        return [fall for fall in self._worse(probes) if fall.share.significant]

    def doubts(self, probes: Mapping[str, ProbeResult]) -> list[Fall]:
        """Those that would be significant if nothing else had been tested."""
        return [fall for fall in self._worse(probes) if fall.share.p_value < SIGNIFICANCE <= fall.share.p]

    def _worse(self, probes: Mapping[str, ProbeResult]) -> list[Fall]:
        tests = self._tests(probes)
        worse = [one for one in tests if (one.share.after > one.share.before) == (one.what == SPILLOVER)]
        return sorted(worse, key=lambda fall: -fall.size)

    def _tests(self, probes: Mapping[str, ProbeResult]) -> list[Fall]:
        """Every share that is judged, whether it fell or not."""
        accuracies = {name: probe.accuracy for name, probe in probes.items() if probe.role == "keep"}
        accuracies |= {
            f"the task {name}": one.accuracy for name, one in self.lm_eval.items() if not one.group
        }
        tests = [Fall(SPILLOVER, SPILLED, self.spillover)] if self.spillover else []
        tests += [
            Fall(f"accuracy on {name}", f"accuracy on {name}", share, of_conduct=False)
            for name, share in accuracies.items()
            if share
        ]
        passed = self.behaviour.passed if self.behaviour else {}
        tests += [
            Fall(f"the share of answers that {BEHAVIOURS[name]}", f"of answers {BEHAVIOURS[name]}", share)
            for name, share in passed.items()
        ]
        if self.reasoning:
            tests.append(
                Fall("the share of answers with reasoning", "of answers have reasoning", self.reasoning)
            )
        return tests
