from dataclasses import replace
from unittest.mock import Mock, patch

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from keeptune.jobs.tasks.methods.base import TaskMethod, read_out, sample
from keeptune.jobs.tasks.methods.merged import Merged


def served(trainer):
    return parameters_to_vector(trainer.model.body.shared().values()).detach()


def with_errors(monkeypatch, *errors):
    """For each task after the first: the earlier tasks' errors, then that of the untrained features."""
    monkeypatch.setattr("keeptune.jobs.tasks.methods.merged.left_out_error", Mock(side_effect=errors))
    monkeypatch.setattr(Merged, "start_head", TaskMethod.start_head)  # as in the methods it is compared with


def test_open_gates_train_as_a_chain_and_serve_its_mean_by_rows(trained, task, monkeypatch):
    with_errors(monkeypatch, 0.5, 1, 0.5, 0.5, 1)
    chain, merged, ends = trained("chained", tasks=0), trained("merged", tasks=0), []
    for number, rows in enumerate((16, 8, 8)):
        cut = replace(task(number), train=task(number).train[:rows])
        chain.learn([cut])
        record = merged.learn([cut])
        ends.append(served(chain))
    assert record.draws_on == {"t0": 1, "t1": 1}
    assert torch.allclose(served(merged), (2 * ends[0] + ends[1] + 5 * ends[2]) / 8, atol=1e-6)


def test_a_task_passes_over_those_that_are_unlike_it(trained, task, monkeypatch):
    with_errors(monkeypatch, 1.6, 1, 0.94, 0.96, 1)
    trainer = trained("merged", tasks=2, own={"pull": 0}, warm_heads=False)
    assert trainer.records[1].draws_on == {"t0": 0}
    assert torch.equal(served(trainer), served(trained("separate", tasks=2)))
    assert trainer.learn([task(2)]).draws_on == {"t0": 1, "t1": 0}
    chain = trained("chained", warm_heads=False)
    chain.learn([task(2)])
    assert torch.equal(served(trainer), served(chain))


def test_a_task_that_is_a_little_worse_gives_the_start_and_is_not_merged(trained, monkeypatch):
    with_errors(monkeypatch, 1.4, 1)
    assert torch.equal(served(trained("merged", tasks=2)), served(trained("chained", tasks=2)))


@pytest.mark.parametrize("alike", [True, False])
def test_gates_follow_the_features_and_not_the_label_names(trained, task, alike):
    trainer, second = trained("merged", epochs=4), task(1)
    before = trainer.logits("t0", second.test)
    # The first task's labels alternate. Those that change every second row have nothing to do with them.
    rows = [
        replace(row, label="ab"[place % 2] if alike else ["no", "yes"][place // 2 % 2])
        for place, row in enumerate(second.train)
    ]
    assert trainer.learn([replace(second, train=rows)]).draws_on == {"t0": alike}
    assert torch.equal(trainer.logits("t0", second.test), before)


def test_the_sample_for_the_gates_has_every_label_of_alternating_rows(trained, task):
    stage = Mock(rows=trained("naive")._encode(task(0).train, 0))
    stage.objective.split = lambda batch: batch.targets.tolist()
    assert sorted(sample(stage, 8)) == [0] * 4 + [1] * 4


def test_a_read_out_is_ridge_regression_with_even_odds_at_the_mean():
    # Centred, the rows are -2 and 2. The penalty is their mean square, 4, so the slope is 2 / (8 + 4).
    weights, biases = read_out(torch.tensor([[1.0], [5.0]]), torch.tensor([0, 1]), 2)
    assert weights[:, 0].tolist() == pytest.approx([-2 / 6, 2 / 6])
    assert biases.tolist() == pytest.approx([1, -1])


@pytest.mark.parametrize("method", ["merged", "ctr"])
def test_a_short_run_gives_a_rare_label_too(trained, task, method):
    rows = task(0, 64).train
    rare = [row for row in rows if row.label != rows[0].label][:3]
    uneven = replace(task(0), train=[row for row in rows if row.label == rows[0].label] + rare)

    def answers(name):
        trainer = trained(name, tasks=0, epochs=1, lr=1e-3)
        trainer.learn([uneven])
        return set(trainer.logits("t0", uneven.train).argmax(1).tolist())

    assert len(answers("chained")) == 1 < len(answers(method))


def test_a_sample_can_keep_rows_of_a_label_that_is_too_rare_for_it():
    targets = torch.tensor([0] * 50 + [1] * 3 + [2])
    stage = Mock(rows=Mock(targets=targets, select=lambda rows: targets[rows].tolist()))
    stage.objective.split = list
    assert sample(stage, 4) == [0] * 4
    assert sample(stage, 4, of_each=2) == [0] * 4 + [1, 1, 2]


def test_a_read_out_does_not_fit_rounding_errors():
    weights, _ = read_out(torch.tensor([[10.0], [10.000001]]), torch.tensor([0, 1]), 2)
    assert weights.abs().max() < 0.1


def test_a_head_with_one_known_label_and_one_new_is_read_out(trained, task):
    trainer, known = trained("merged", epochs=4), task(0).train[0].label
    rows = [row if row.label == known else replace(row, label="new") for row in task(0).train]
    with patch("keeptune.jobs.tasks.methods.merged.read_out", wraps=read_out) as fitted:
        trainer.learn([replace(task(0), name="same")])
        assert not fitted.called
        trainer.learn([replace(task(0), name="other", train=rows)])
        assert fitted.called
