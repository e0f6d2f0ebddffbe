"""The probes that perplexity is judged on, and what chance can explain among so many."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from scipy.special import ndtri

from keeptune.runs.records import SIGNIFICANCE, ProbeResult

BUILTIN_SET = "the built-in set"
_MOST_SKIPPED = 0.2
# A loss is never spread evenly. The set's worst probe rises about this many times more than the set.
_UNEVEN = 3
_LEAST_GAIN = 0.001  # nats; less would not show in a percentage


@dataclass(frozen=True)
class Gate:
    name: str
    probe: ProbeResult
    part: bool  # of the built-in set
    wholes: int  # how many gates there are that are no parts
    tests: int  # and how many in all

    @property
    def gapped(self) -> bool:
        """So much of its file could not be measured that the rest does not stand for it."""
        return self.probe.skipped > _MOST_SKIPPED

    def clearly_above(self, limit: float) -> bool:
        return self._exceeds(limit, SIGNIFICANCE / 2 / self.tests)

    def forgot(self, limit: float) -> bool:
        """A built-in probe may have 50 tokens and cannot be enlarged, so its estimate alone is not enough."""
        if self.part:
            return self.clearly_above(_UNEVEN * limit)
        return self.probe.perplexity_change > limit and self.clearly_above(0)

    def over(self, limit: float) -> bool:
        """A lone gate goes by its estimate. The largest of many is allowed what chance adds to it."""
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
