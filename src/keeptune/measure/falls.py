"""What a model lost that perplexity does not show: significant falls of a share, and a rise of spill-over."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from keeptune.runs.records import (
    BEHAVIOURS,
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
        return f"{self.what} {moved} from {share.before:.0%} to {share.after:.0%} ({p_text(share.p_value)})"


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

    def falls(self, probes: Mapping[str, ProbeResult]) -> list[Fall]:
        """The largest first."""
        accuracies = {name: probe.accuracy for name, probe in probes.items() if probe.role == "keep"}
        accuracies |= {
            f"the task {name}": one.accuracy for name, one in self.lm_eval.items() if not one.group
        }
        falls = [
            Fall(f"accuracy on {name}", f"accuracy on {name}", share, of_conduct=False)
            for name, share in accuracies.items()
            if share and share.fell
        ]
        passed = self.behaviour.passed if self.behaviour else {}
        falls += [
            Fall(f"the share of answers that {BEHAVIOURS[name]}", f"of answers {BEHAVIOURS[name]}", share)
            for name, share in passed.items()
            if share.fell
        ]
        if self.reasoning and self.reasoning.fell:
            falls.append(
                Fall("the share of answers with reasoning", "of answers have reasoning", self.reasoning)
            )
        if self.spillover and self.spillover.rose:
            falls.insert(0, Fall(SPILLOVER, SPILLED, self.spillover))
        return sorted(falls, key=lambda fall: -fall.size)
