"""The numbers of the `tasks` commands, written as the page and the terminal must agree on."""

from dataclasses import dataclass
from typing import Literal

from keeptune.jobs.tasks.records import Figures, SequencesResult, Spread, Standing
from keeptune.reporting.formats import Tone, signed

Metric = Literal["macro_f1", "accuracy"]
METRICS: dict[Metric, str] = {"macro_f1": "Macro-F1", "accuracy": "Accuracy"}
HEADINGS = ["Accuracy", "Macro-F1", "Learned", "Forgetting", "Backward", "Forward"]
ROUNDING = 1e-9  # means of equal scores can differ by this much

FORMULAS = {
    "Learned": "the mean over tasks of R[j][j]",
    "Forgetting": "the mean over j < T of the best score before T, minus R[T][j]",
    "Backward": "the mean over j < T of R[T][j] - R[j][j]",
    "Forward": "the mean over j > 1 of R[j][j], minus task j's score by the method separate",
}
NOTATION = "R[i][j] is the score on task j after stage i, and T is the last stage."


@dataclass(frozen=True)
class Cell:
    spread: Spread | None
    transfer: bool = False  # it has a sign, and above zero is good

    @property
    def text(self) -> str:
        return self._written(self.spread.value) if self.spread else "n/a"

    @property
    def interval(self) -> str:
        ends = self.spread and self.spread.interval
        return "[{}, {}]".format(*map(self._written, ends)) if ends else ""

    @property
    def margin(self) -> str:
        ends = self.spread and self.spread.interval
        return f"+/-{points((ends[1] - ends[0]) / 2)}" if ends else ""

    @property
    def tone(self) -> Tone:
        low, high = (self.transfer and self.spread and bounds(self.spread)) or (0, 0)
        return "good" if low > 0 else "bad" if high < 0 else "flat"

    def _written(self, value: float) -> str:
        return signed(100 * value, 1) if self.transfer else points(value)


def points(share: float) -> str:
    return signed(100 * share, 1).removeprefix("+")


def bounds(spread: Spread) -> tuple[float, float] | None:
    """A method that ignores the order repeats one run in every order. That is not certainty."""
    ends = spread.interval
    return ends if ends and ends[1] - ends[0] > ROUNDING else None


def family(method: str) -> str:
    return method.partition("@")[0]


def is_upper_bound(standing: Standing) -> bool:
    return family(standing.method) == "joint"


def ranked(result: SequencesResult) -> list[Standing]:
    """By final macro-F1, with joint training last."""
    return sorted(result.standings, key=lambda one: (is_upper_bound(one), -one.macro_f1.final.value))


def cells(standing: Standing, metric: Metric) -> list[Cell]:
    """Under `HEADINGS`: both final scores, and the rest in `metric`."""
    own: Figures = getattr(standing, metric)
    levels = standing.accuracy.final, standing.macro_f1.final, own.learned, own.forgetting
    return [*map(Cell, levels), Cell(own.backward, transfer=True), Cell(own.forward, transfer=True)]
