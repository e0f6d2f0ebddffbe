from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from keeptune.jobs.tasks.methods.likeness import sample


def served(pupil):
    return parameters_to_vector(pupil.model.body.shared().values()).detach()


def with_errors(monkeypatch, *errors):
    """For each task after the first: the earlier tasks' errors, then that of the untrained features."""
    monkeypatch.setattr("keeptune.jobs.tasks.methods.merged.left_out_error", Mock(side_effect=errors))


def test_open_gates_train_as_a_chain_and_serve_its_mean_by_rows(student, monkeypatch):
    with_errors(monkeypatch, 0.5, 1, 0.5, 0.5, 1)
    chain, merged, ends = student("chained", tasks=0), student("merged", tasks=0), []
    for number, rows in enumerate((16, 8, 8)):
        task = replace(student.task(number), train=student.task(number).train[:rows])
        chain.learn([task])
        record = merged.learn([task])
        ends.append(served(chain))
    assert record.draws_on == {"t0": 1, "t1": 1}
    assert torch.allclose(served(merged), (2 * ends[0] + ends[1] + 5 * ends[2]) / 8, atol=1e-6)


def test_a_task_passes_over_those_that_are_unlike_it(student, monkeypatch):
    with_errors(monkeypatch, 1.6, 1, 0.94, 0.96, 1)
    pupil = student("merged", tasks=2, own={"pull": 0}, warm_heads=False)
    assert pupil.records[1].draws_on == {"t0": 0}
    assert torch.equal(served(pupil), served(student("separate", tasks=2)))
    assert pupil.learn([student.task(2)]).draws_on == {"t0": 1, "t1": 0}
    chain = student("chained", warm_heads=False)
    chain.learn([student.task(2)])
    assert torch.equal(served(pupil), served(chain))


def test_a_task_that_is_a_little_worse_gives_the_start_and_is_not_merged(student, monkeypatch):
    with_errors(monkeypatch, 1.4, 1)
    assert torch.equal(served(student("merged", tasks=2)), served(student("chained", tasks=2)))


@pytest.mark.parametrize("alike", [True, False])
def test_gates_follow_the_features_and_not_the_label_names(student, alike):
    pupil, task = student("merged", epochs=4), student.task(1)
    before = pupil.logits("t0", task.test)
    # The first task's labels alternate. Those that change every second row have nothing to do with them.
    rows = [
        replace(row, label="ab"[place % 2] if alike else ["no", "yes"][place // 2 % 2])
        for place, row in enumerate(task.train)
    ]
    assert pupil.learn([replace(task, train=rows)]).draws_on == {"t0": alike}
    assert torch.equal(pupil.logits("t0", task.test), before)


def test_the_sample_for_the_gates_has_every_label_of_alternating_rows(student):
    stage = Mock(rows=student("naive")._encode(student.task(0).train, 0))
    stage.objective.split = lambda batch: batch.targets.tolist()
    assert sorted(sample(stage, 8)) == [0] * 4 + [1] * 4
