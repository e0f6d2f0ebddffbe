"""Following the probes during training, for the report's charts."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from keeptune.measure.probes import Probe
from keeptune.measure.scoring import Score, Scores, score
from keeptune.models.objectives import TokenObjective
from keeptune.runs.records import CurvePoint, StepLog
from keeptune.setup.measurement import Reading
from keeptune.train.method import Method

_CURVE_POINTS = 5
_CURVE_SHARE = 8  # the curve's samples are this many times smaller than the probes


class Watch(Method):
    """Reads the loss on small samples at the steps that are `due`. It changes nothing."""

    name = "curve"

    def __init__(self, samples: Sequence[Probe], objective: TokenObjective, due: Collection[int]) -> None:
        super().__init__()
        self._probes, self._objective, self._due = samples, objective, due
        self.losses: dict[int, list[float]] = {}  # by step, a loss for each sample

    @property
    def cost(self) -> int:
        return len(self._due) * sum(probe.cost for probe in self._probes)

    def read(self, model: nn.Module) -> list[float]:
        return self._means(score(model, self._objective, self._probes))

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        if log.step in self._due:
            self.losses[log.step] = self.read(model)
        return False

    def _means(self, scores: Scores) -> list[float]:
        return [mean_loss(scores[probe.name][: len(probe.items)]) for probe in self._probes]

    def state(self) -> dict[str, Tensor]:
        return {
            str(step): torch.tensor(losses, dtype=torch.float64)
            for step, losses in self.losses.items()
            if losses
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.losses = {int(step): losses.tolist() for step, losses in state.items()}


class Curve(Watch):
    """One probe of learning and one of forgetting, as changes since the start."""

    def __init__(
        self, probes: Sequence[Probe], objective: TokenObjective, steps: int, probe_tokens: int
    ) -> None:
        firsts = (next((probe for probe in probes if probe.role == role), None) for role in ("learn", "keep"))
        samples = [probe.head(max(1, probe_tokens // _CURVE_SHARE)) for probe in firsts if probe]
        # Denser early on, where most happens.
        due = {math.ceil(steps * (point / _CURVE_POINTS) ** 1.5) for point in range(1, _CURVE_POINTS)}
        super().__init__(samples, objective, due - {steps})

    def points(self, before: Reading, after: Reading, last_step: int) -> list[CurvePoint]:
        start = self._means(before.scores)
        losses = {0: start} | self.losses | {last_step: self._means(after.scores)}
        return [
            CurvePoint(
                step=step, probe=probe.name, role=probe.role, change=losses[step][index] - start[index]
            )
            for index, probe in enumerate(self._probes)
            for step in sorted(losses)
        ]


def mean_loss(scores: Sequence[Score]) -> float:
    return sum(sum(item.losses) for item in scores) / sum(len(item.losses) for item in scores)
