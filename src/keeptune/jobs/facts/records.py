"""What the `facts` commands store and return."""

import math
import os
from typing import Any, Literal

from keeptune.runs.folder import ResultFolder
from keeptune.runs.records import FORMAT, Estimate, Record

TO_LEARN, WITHHELD, NOT_TO_FORGET = SETS = "to_learn", "withheld", "not_to_forget"
STALE = "stale"  # the facts to learn again, scored on the answers that they replace

Interval = tuple[float, float]  # 95% bootstrap over facts


class Reading(Record):
    epoch: int  # 0 is before training
    accuracy: dict[str, list[float]]  # by set and fact: the share of answer tokens that are right


class Peak(Record):
    """A run at one epoch."""

    epoch: int
    accuracy: Estimate  # on the facts to learn
    withheld: Estimate
    not_to_forget: Estimate
    gain: Estimate  # the rise on the facts to learn, less the rise on the withheld ones
    stale: Estimate | None = None

    @property
    def total_knowledge(self) -> float:
        return self.accuracy.value + self.not_to_forget.value


class Trial(Record):
    """One learning rate, on the validation facts."""

    lr: float
    top: Peak
    best: Peak


class FactArm(Record):
    method: str  # a stack is joined by "+"
    lr: float
    lora: int
    seconds: float
    curve: list[Reading]
    top: Peak  # the paper's row: the first epoch of highest accuracy, chosen on these very facts
    validated: Peak | None = None  # at the epoch whose gain was best on the validation facts
    trials: list[Trial] = []


class FactsResult(Record):
    format: int = FORMAT
    command: Literal["facts run"] = "facts run"
    model: str
    sets: str
    sizes: dict[str, int]
    guess: Estimate  # of answering each relation's commonest answer among the other facts
    settings: dict[str, Any]
    arms: list[FactArm]
    warnings: list[str] = []


class PeriodScore(Record):
    """Losses are the mean over facts of nats per answer token."""

    period: str
    unchanged: Estimate
    changed: Estimate

    @property
    def average(self) -> float:
        return (self.unchanged.value + self.changed.value) / 2

    @property
    def perplexities(self) -> tuple[float, ...]:
        """Of the unchanged, the changed and the average loss."""
        losses = self.unchanged.value, self.changed.value, self.average
        return tuple(math.exp(min(loss, 700.0)) for loss in losses)


class PeriodArm(Record):
    method: str
    lr: float
    lora: int
    seconds: float
    periods: list[PeriodScore]  # each just after its own text


class PeriodsResult(Record):
    format: int = FORMAT
    command: Literal["facts periods"] = "facts periods"
    model: str
    folder: str
    sizes: dict[str, dict[str, int]]  # by period: its "documents", "unchanged" and "changed"
    settings: dict[str, Any]
    untrained: list[PeriodScore]
    arms: list[PeriodArm]
    warnings: list[str] = []


class TokenWeight(Record):
    start: int  # in characters
    end: int
    weight: float  # between 0 and 1; only its size beside the document's others matters


class Shading(Record):
    """What `facts show` gives."""

    scorer: str
    documents: list[list[TokenWeight]]
    texts: list[str]  # one for each of the documents
    lines: list[int]
    answers: list[tuple[int, int] | None]  # the characters of each one's answer, where the row has one
    auroc: float | None = None  # the mean over documents of how answer tokens rank above the others
    capitals_auroc: float | None = None  # the same for "begins with a capital letter"
    warnings: list[str] = []


class BuiltSets(Record):
    format: int = FORMAT
    command: Literal["facts build"] = "facts build"
    model: str
    tested: int
    sizes: dict[str, int]  # by file, relative to the folder
    warnings: list[str] = []


class ArmCurve(Record):
    """arms/KEY.json: one method at one learning rate."""

    format: int = FORMAT
    seconds: float
    curve: list[Reading]


class ArmPeriods(Record):
    """arms/KEY.json of `facts periods`."""

    format: int = FORMAT
    seconds: float
    periods: list[PeriodScore]


class FactsFolder(ResultFolder):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.arms = self.path / "arms"
