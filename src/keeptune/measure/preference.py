"""The task score of preference pairs: how often a model finds the chosen answer the likelier one."""

import numpy as np

from keeptune.measure.probes import FEWEST_ITEMS, Probe
from keeptune.measure.scoring import Scores
from keeptune.measure.statistics import count_flips, flips_interval, mcnemar
from keeptune.runs.records import Flips, Margins, Miss, TaskScore

_ROUNDING = 1e-3  # nats; a margin that changed by less has not moved


def preference_score(probes: list[Probe], before: Scores, after: Scores) -> TaskScore | None:
    """Of the first probe to learn, if most of its rows are pairs."""
    probe = next((probe for probe in probes if probe.role == "learn"), None)
    if probe is None or 2 * len(pairs := [at for at, one in enumerate(probe.items) if one.pair]) <= len(
        probe.items
    ):
        return None
    sides = [[scores[probe.name][at] for at in pairs] for scores in (before, after)]
    chosen = np.array([[-sum(one.losses) for one in side] for side in sides])  # [2, pairs], as the next
    margins = np.array([[one.margin for one in side] for side in sides])
    old, new = margins > 0
    flips, moved = count_flips(zip(old.tolist(), new.tolist(), strict=True)), margins[1] - margins[0]
    wider, narrower = int((moved > _ROUNDING).sum()), int((moved < -_ROUNDING).sum())
    return TaskScore(
        metric="preference",
        items=len(pairs),
        before=float(old.mean()),
        after=float(new.mean()),
        probe=probe.name,
        change_interval=flips_interval(flips, len(pairs)),
        flips=flips,
        p_value=mcnemar(flips),
        thin=len(pairs) < FEWEST_ITEMS,
        wrong=[Miss(line=line) for line in sorted(probe.items[at].line for at in np.compress(~new, pairs))],
        margins=Margins(
            chosen=chosen.mean(1).tolist(),
            rejected=(chosen - margins).mean(1).tolist(),
            widened=wider / len(pairs),
            p_value=mcnemar(Flips(right_to_wrong=narrower, wrong_to_right=wider)),
            chosen_fell=float((chosen[1] < chosen[0] - _ROUNDING).mean()),
        ),
    )
