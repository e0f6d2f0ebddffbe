from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from keeptune.jobs.tasks.methods.ctr import CTR

ROWS = 96
TARGETS = torch.arange(ROWS) % 2
SIGNS = 2.0 * TARGETS - 1


def features(signal, seed=0):
    """Noise, with the labels in the first column."""
    rows = torch.randn(ROWS, 8, generator=torch.Generator().manual_seed(seed))
    rows[:, 0] += signal * SIGNS
    return rows


def head(column, sign=1):
    return lambda rows: 2 * sign * torch.stack([-rows[:, column], rows[:, column]], 1)


def method(heads, labels, rows=None):
    """About to learn a task whose labels are a and b."""
    own = CTR()
    own.model, own.stage = (
        SimpleNamespace(heads=heads, labels=[*labels, "ab"]),
        SimpleNamespace(task=len(heads)),
    )
    own.memory = {f"rows/{task}": torch.tensor(count) for task, count in enumerate(rows or [1] * len(heads))}
    return own


@pytest.mark.parametrize(
    ("theirs", "answers", "labels", "opens"),
    [
        pytest.param(features(3, 1), head(0), "xy", True, id="the same question under other names"),
        pytest.param(features(3, 1), head(0, -1), "ab", True, id="the opposite question"),
        pytest.param(features(3, 1), head(1), "ab", False, id="good features, but another question"),
        pytest.param(features(0, 1), head(0), "ab", False, id="only the names are the same"),
        pytest.param(features(1), head(0), "ab", True, id="no better, but right without fitting"),
        pytest.param(features(1), head(0), "xy", False, id="no better"),
        pytest.param(features(1), head(0, 0), "xy", False, id="a blank head"),
    ],
)
def test_a_gate_opens_only_to_a_task_that_helps(theirs, answers, labels, opens):
    routed = method([answers], [labels])._route([theirs], features(1), TARGETS)
    assert routed == (([0], 0) if opens else ([], None))


def test_a_gate_does_not_open_both_ways_to_the_opposite_question():
    own = method([head(0), head(0, -1)], ["ab", "ab"])
    assert own._route([features(3, 1)] * 2, features(1), TARGETS)[0] == [0, 1]
    assert own._both_ways == [0]


def test_training_starts_from_the_open_capsule_that_has_seen_most_rows():
    own = method([head(0)] * 4, ["ab"] * 4, rows=[30, 10, 20, 99])
    own.memory["inherited/1"] = torch.tensor(30)
    earlier = [features(signal, 1) for signal in (3, 3, 3, 0)]
    assert own._route(earlier, features(1), TARGETS) == ([0, 1, 2], 1)
    assert own.memory["inherited/4"] == 40


def test_nothing_passes_a_shut_gate_and_old_answers_stay(trained, task):
    # The first task's labels alternate. Those that change every second row have nothing to do with them.
    rows = [replace(row, label="ab"[place // 2 % 2]) for place, row in enumerate(task(1).train)]
    unlike, trainer = replace(task(1), train=rows), trained("ctr", epochs=4)
    alone, before = trained("ctr", tasks=0, epochs=4), trainer.logits("t0", rows)
    alone.learn([unlike])
    assert trainer.learn([unlike]).draws_on == {"t0": 0}
    assert torch.equal(trainer.logits("t1", rows), alone.logits("t1", rows))
    assert torch.equal(trainer.logits("t0", rows), before)
    assert trainer.learn([task(2)]).draws_on["t0"] == 1


@pytest.mark.parametrize(("suffix", "share"), [("", 0.5 * 32 / 48), ("!", 0)])
def test_only_a_later_task_with_the_same_question_is_averaged_into_an_old_one(trained, task, suffix, share):
    trainer = trained("ctr", epochs=4, own={"margin": 0})
    rows = [replace(row, label=row.label + suffix) for row in task(0, 32).train]
    with patch("keeptune.jobs.tasks.methods.ctr._NEARLY", 100):  # a read-out makes hardly any error here
        assert trainer.learn([replace(task(1), train=rows)]).draws_on == {"t0": 1}
    old, new = trainer.memory["ended/0"], trainer.memory["ended/1"]
    assert not torch.allclose(old, new, atol=1e-3)
    assert torch.allclose(parameters_to_vector(trainer.model.copies[0]), old.lerp(new, share), atol=1e-6)
