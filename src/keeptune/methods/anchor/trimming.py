"""Removing the part of an update that the new data does not need.

Along the line from the starting weights to the trained ones, learning is nearly flat at the far end,
while forgetting grows with the square of the distance. So the last stretch is mostly the optimiser's
noise, and undoing it costs little. How much to undo is read from the loss on the new data, and from the drift
on replayed text: the update is shortened further while that removes more drift than it loses learning.
"""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from torch import Tensor, nn

from keeptune import progress
from keeptune.inputs.batch import Batch
from keeptune.methods.updates import LEAST_SHARE, Interpolation
from keeptune.models.modes import onloaded
from keeptune.models.objectives import Objective, total_loss
from keeptune.train.method import Stage

_TOKENS_AHEAD = 1536  # at least; a long run can afford a hundredth of its tokens
_LAST_PART = 8  # in the last eighth of a run, the learning rate has all but decayed
# The most that is traded for less drift. A few crops measure drift roughly, and overstate the real loss.
_MOST_SHARE_TRADED, _MOST_NATS_TRADED = 0.1, 0.02  # of the learning; a token
_SHARES = [1.0, 0.8, 0.55, LEAST_SHARE]


def batches_ahead(stage: Stage) -> list[Batch]:
    """Those that would have come next: rows not yet seen, if there are any."""
    return [stage.batches(stage.steps + ahead) for ahead in range(_count_ahead(stage))]


def least_learned_batches(stage: Stage) -> list[Batch]:
    """Rows that were trained on favour the whole update. After one epoch every row has been, but the last
    ones at so low a learning rate that they are still nearly new."""
    count, epoch = min(_count_ahead(stage), max(1, stage.steps // _LAST_PART)), stage.steps_per_epoch or 0
    once = _LAST_PART <= stage.steps <= epoch
    first = min(stage.steps, epoch - count) if once else stage.steps
    return [stage.batches(first + ahead) for ahead in range(count)]


def _count_ahead(stage: Stage) -> int:
    assert stage.language
    return max(math.ceil(_TOKENS_AHEAD / stage.language.tokens_per_step), stage.steps // 100)


def trim(
    model: nn.Module,
    start: dict[str, Tensor],
    reference: nn.Module,
    objective: Objective,
    batches: Sequence[Batch],
    tolerance: float,
    drift: float = 0.0,
) -> float:
    """Keep the least share of the update whose learning on `batches` is within `tolerance` of the best,
    or less while that removes more of the whole update's `drift`, in nats a token, than it costs."""
    update, learned = Interpolation(model, start), dict[float, float]()
    drift = drift if math.isfinite(drift) else 0.0
    tokens = sum(float(batch.weights.sum()) for batch in batches) or 1.0
    with progress.bar("Trimming the update", len(_SHARES)) as advance:
        with onloaded(reference):
            before = total_loss(reference, objective, batches)

        def falls_short(share: float) -> bool:
            update.move_to(share)
            learned[share] = (before - total_loss(model, objective, batches)) / tokens
            advance(1)
            if not math.isfinite(learned[share]):
                return False
            return share not in _enough(np.array([*learned]), np.array([*learned.values()]), tolerance, drift)

        if any(map(falls_short, _SHARES)):
            if len(learned) == 2:
                falls_short(fmean(learned))
            update.move_to(_least_share(learned, tolerance, drift))
    return update.share


def _enough(shares: np.ndarray, learned: np.ndarray, tolerance: float, drift: float) -> np.ndarray:
    best = np.nanmax(learned)
    lost = (best - learned) / (abs(best) or 1.0)
    pays = shares >= shares[np.nanargmax(learned - drift * shares**2)]
    affordable = (lost <= _MOST_SHARE_TRADED) & (best - learned <= _MOST_NATS_TRADED)
    return shares[(lost <= tolerance) | (pays & affordable)]


def _least_share(learned: dict[float, float], tolerance: float, drift: float) -> float:
    """Each point costs a pass, so the rest are read from the parabola through the lowest three."""
    shares = sorted(learned)[:3]
    if not all(map(math.isfinite, learned.values())):
        return max((share for share in shares if math.isfinite(learned[share])), default=shares[0])
    between = np.linspace(shares[0], shares[-1], 501)
    curve = np.polyval(np.polyfit(shares, [learned[share] for share in shares], 2), between)
    known = np.append(between, [*learned]), np.append(curve, [*learned.values()])
    return float(_enough(*known, tolerance, drift).min())
