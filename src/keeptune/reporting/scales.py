"""The axis behind the intervals that a page draws inside its tables."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from matplotlib.ticker import MaxNLocator

from keeptune.runs.records import ProbeResult

_LEAST_SPAN = 0.01  # nats; without it, rounding noise would fill the axis and look like change


@dataclass(frozen=True)
class Scale:
    low: float
    high: float

    @classmethod
    def around(cls, probes: Iterable[ProbeResult], mark: float | None = None) -> "Scale":
        """Wide enough for zero, for every interval, and for `mark`."""
        values = [0.0, mark or 0.0, *(x for probe in probes for x in (probe.change, *probe.change_interval))]
        low, high = min(filter(math.isfinite, values)), max(filter(math.isfinite, values))
        span = max(high - low, _LEAST_SPAN)
        middle = (low + high) / 2
        return cls(middle - 0.56 * span, middle + 0.56 * span)

    def at(self, value: float) -> str:
        """A position along the axis, as a CSS percentage."""
        share = (value - self.low) / (self.high - self.low) if math.isfinite(value) else 1.0
        return f"{100 * share:.2f}%"

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)
        rounded = [round(float(value), 9) for value in values if self.low <= value <= self.high]
        return [(value, f"{value:+g}" if value else "0") for value in rounded]
