"""The numbers of a study, written as the page and the terminal must agree on."""

from dataclasses import dataclass

from matplotlib.ticker import EngFormatter

from keeptune.jobs.inspect.records import FIGURES
from keeptune.jobs.study.arms import LAST, Arm, Facet, Mean
from keeptune.jobs.study.resistance import LEARNED, RETAINED, Correlation

_LABELS = {LEARNED: "Learned loss", RETAINED: "Retained loss", **FIGURES}


@dataclass(frozen=True)
class Column:
    heading: str
    probe: str
    stage: int

    def loss(self, arm: Arm) -> Mean:
        return arm.score(self.probe, self.stage)

    def accuracy(self, arm: Arm) -> Mean:
        return arm.score(self.probe, self.stage, "accuracy")


def columns(facet: Facet) -> list[Column]:
    """Learned, retained and later loss, but none that would repeat another."""
    found = [Column("Learned", facet.retained, facet.arms[0].taught)]
    if len(facet.stages) > 1:
        found.append(Column("Retained", facet.retained, LAST))
    if facet.later != facet.retained:
        found.append(Column("Later", facet.later, LAST))
    return found


def label(figure: str) -> str:
    return _LABELS.get(figure, figure)


def precision(mean: Mean) -> str:
    """Figures have no common scale: two CKAs may differ in the fourth place, and two ranks by tens."""
    return ".4f" if abs(mean.value) < 1 else ".3f"


def number(mean: Mean, form: str = ".3f") -> str:
    if mean.known:
        return format(mean.value, form)
    return "diverged" if mean.seeds else "n/a"


def margin(mean: Mean, form: str = ".3f") -> str:
    """Half the interval, or nothing."""
    return format(mean.interval[1] - mean.value, form) if mean.interval else ""


def interval(mean: Mean, form: str = "+.3f") -> str:
    return "[{}, {}]".format(*(format(end, form) for end in mean.interval)) if mean.interval else ""


def tokens(count: float) -> str:
    return EngFormatter(sep="")(float(f"{count:.3g}")).replace("G", "B")


def p_value(correlation: Correlation) -> str:
    return "p < 0.001" if correlation.p_value < 0.001 else f"p = {correlation.p_value:.2g}"
