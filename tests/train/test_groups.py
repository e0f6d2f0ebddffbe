"""An objective on pairs of rows, as DPO's is."""

import pytest
import tiny
import torch
from torch.nn import functional

from keeptune import InputError, Method
from keeptune.inputs.batch import collate
from keeptune.inputs.encode import document
from keeptune.methods.weighting import EAFT
from keeptune.models.objectives import CausalLM, GroupObjective, local_micro_batches
from keeptune.models.placement import choose_placement
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Stage

# Sorting by length or by prefix would separate each pair.
ROWS = [
    list(range(first, first + size)) for first, size in [(5, 4), (9, 20), (9, 19), (5, 3), (9, 12), (5, 5)]
]
PAIRS = collate([document(ids) for ids in ROWS], [7, 7, 2, 2, 4, 4])


class Preference(GroupObjective, CausalLM):
    """The first row of a pair should have the lower loss."""

    def task_loss(self, model, batch):
        by_row = self.predict(model, batch).losses.split(batch.weights.count_nonzero(1).tolist())
        better, worse = torch.stack([losses.mean() for losses in by_row]).view(-1, 2).T
        return functional.softplus(better - worse).sum()


class Replaying(Method):
    name = "replaying"

    def extra_rows(self, step):
        return collate([document(ROWS[1])])


def test_pairs_stay_together_and_the_objective_gives_their_loss(monkeypatch):
    model = tiny.model(initializer_range=0.2)
    objective = Preference(choose_placement("cpu"), 25).fitted(model)
    means = [model(ids, labels=ids).loss.detach() for ids in (torch.tensor([row]) for row in ROWS)]
    stage = Stage(1, 0, objective, lambda _: PAIRS)
    (log,) = train(model, stage, [Replaying()], Optimisation(1e-3))
    assert log.loss == pytest.approx(
        sum(functional.softplus(means[at] - means[at + 1]) for at in (0, 2, 4)) / 3
    )
    assert log.extra == {"replaying": pytest.approx(19 * float(means[1]))}
    with pytest.raises(InputError, match="one loss for a group"):
        train(model, stage, [EAFT()], Optimisation(1e-3))

    monkeypatch.setattr("keeptune.processes.count", lambda: 2)
    dealt = []
    for index in range(2):
        monkeypatch.setattr("keeptune.processes.index", lambda index=index: index)
        dealt.append([part.rows() for part, _ in local_micro_batches(objective, model, PAIRS)])
    assert dealt == [[ROWS[:2]], [ROWS[4:] + ROWS[2:4]]]  # the two pairs fit as one tree
