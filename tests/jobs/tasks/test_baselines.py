"""Each baseline, by the property that defines it."""

from unittest.mock import Mock, patch

import pytest
import tiny
import torch
from sklearn.linear_model import Ridge

from keeptune.inputs.batch import collate
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.rows import Labelled
from keeptune.jobs.tasks.methods import penalties, rehearsal
from keeptune.jobs.tasks.methods.base import TaskMethod, left_out_error


def shared(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.model.body.shared().values()])


def drift(trained, task, spec, own=None):
    """How far the second task moves the first one's logits."""
    trainer, rows = trained(spec, own=own), task(0).test
    before = trainer.logits("t0", rows)
    with patch.object(TaskMethod, "start_head"):  # with a wrong head, the shared weights must turn
        trainer.learn([task(1)])
    return float((trainer.logits("t0", rows) - before).abs().mean())


@pytest.fixture(scope="module")
def naive_drift(trained, task):
    return drift(trained, task, "naive")


@pytest.mark.parametrize("encoder", ["adapter", "full", "frozen"])
def test_naive_training_moves_old_answers_and_separate_weights_do_not(trained, task, encoder):
    assert drift(trained, task, f"naive@{encoder}") > 0.01
    assert drift(trained, task, f"separate@{encoder}") == drift(trained, task, f"chained@{encoder}") == 0


def test_separate_starts_anew_and_chained_from_the_last(trained, task):
    for method, same in ("separate", True), ("chained", False):
        alone = trained(method, tasks=0)
        alone.learn([task(1)])
        assert torch.equal(shared(trained(method, tasks=2)), shared(alone)) == same
    assert torch.equal(shared(trained("chained", tasks=2)), shared(trained("naive", tasks=2)))


def test_a_warm_head_is_kept_only_if_its_labels_mean_the_same(trained, task):
    for number, kept in (1, False), (2, True):
        warm, cold = (trained("chained", epochs=4, warm_heads=one) for one in (True, False))
        for trainer in warm, cold:
            trainer.learn([task(number)])
        assert torch.equal(warm.model.heads[1].weight, cold.model.heads[1].weight) != kept
        assert warm.score(task(number)).accuracy == 1


def test_only_an_encoder_that_is_trained_has_dropout(trained):
    bodies = (trained(f"naive@{mode}", tasks=0).model.train().body for mode in ("adapter", "frozen", "full"))
    assert [body.encoder.training for body in bodies] == [False, False, True]


def test_wide_adapters_get_a_lower_learning_rate(trained):
    rates = [trained("chained", tasks=0, lr=None, width=width).lr for width in (16, 64, 1024)]
    assert rates == pytest.approx([1e-3, 1e-3, 2.5e-4])


def test_joint_training_learns_opposite_tasks_at_once(trained, task):
    trainer = trained("joint", tasks=0, epochs=4)
    trainer.learn([task(0), task(1)])
    assert [trainer.score(task(number)).accuracy for number in (0, 1)] == [1, 1]


@pytest.mark.parametrize(
    ("method", "strong"),
    [
        ("l2", {"strength": 100}),
        ("ewc", {"strength": 1e6}),
        ("der++", {"logits": 5}),
        ("owm", {"alpha": 1e-3}),
        ("ucl", {"strength": 100}),
    ],
)
def test_a_strong_protection_halves_the_harm(trained, task, naive_drift, method, strong):
    assert drift(trained, task, method, strong) < naive_drift / 2


def test_replay_keeps_learning_the_old_task_from_its_kept_rows(trained, task):
    def old_loss(spec):
        rows = task(0).train
        logits = trained(spec, tasks=2, epochs=3).logits("t0", rows)
        return torch.nn.functional.cross_entropy(
            logits, torch.tensor([int(row.label == "yes") for row in rows])
        )

    assert old_loss("replay") < old_loss("naive")


def test_ewc_squares_each_rows_gradient(trained, task, monkeypatch):
    monkeypatch.setattr(torch, "multinomial", lambda *_, **__: torch.tensor([0]))
    trainer = trained("ewc@frozen")
    bias, squares = trainer.model.body.plugins[0].down.bias, []
    for row in task(0).train:
        inputs = trainer.tokenizer(row.text, return_tensors="pt", truncation=True, max_length=24)
        squares.append(
            torch.autograd.grad(trainer.model(dict(inputs), 0).log_softmax(-1)[0, 0], bias)[0] ** 2
        )
    assert torch.allclose(trainer.memory["plugins.0.down.bias"], torch.stack(squares).mean(0), rtol=1e-3)


def test_a_gem_removes_only_what_opposes_the_old_rows(trained):
    for gradient, expected in ([1.0, -2.0], [1, 0]), ([1.0, 2.0], [1, 2]):
        gradients = [torch.tensor(gradient)]
        rehearsal.project(gradients, [torch.tensor([0.0, 3.0])])
        assert gradients[0].tolist() == pytest.approx(expected, abs=1e-6)
    trainer = trained("a-gem", tasks=2, own={"rows": 3}, epochs=1, batch_size=16)
    assert trainer.memory["task"].tolist() == [0, 0, 0, 1, 1, 1]


def test_owm_blocks_the_inputs_that_were_seen():
    assert penalties.projection(
        torch.diag(torch.tensor([2.0, 0.0])), 0.01
    ).diagonal().tolist() == pytest.approx([1 / 201, 1])


def test_ucl_holds_a_weight_by_the_surer_of_its_two_units():
    change, mean = torch.tensor([[1.0, 1.0]]), torch.tensor([[2.0, 0.0]])
    penalty = penalties.mean_penalty(
        change, mean, fed=torch.tensor([0.5]), read=torch.tensor([1.0, 0.25]), first=1.0
    )
    assert penalty.item() == (2**2 + 4**2) / 2 + (2 / 0.5) ** 2


def test_cat_compares_left_out_errors_and_frees_only_similar_tasks(trained, task, monkeypatch):
    features, targets = torch.randn(9, 4, generator=torch.Generator().manual_seed(0)), torch.arange(9) % 2
    centred = (features - features.mean(0)).double()
    inputs = torch.cat([centred / centred.square().sum(1).mean().sqrt(), torch.ones(9, 1)], 1)
    wanted, errors = torch.nn.functional.one_hot(targets).double(), []
    for row in range(9):
        others = torch.arange(9) != row
        fitted = Ridge(1.0, fit_intercept=False).fit(inputs[others], wanted[others])
        errors.append(((fitted.predict(inputs[row : row + 1]) - wanted[row].numpy()) ** 2).mean())
    assert left_out_error(features, targets) == pytest.approx(sum(errors) / 9)
    for old_error, similar in (0.0, True), (2.0, False):
        monkeypatch.setattr(
            "keeptune.jobs.tasks.methods.masks.left_out_error", Mock(side_effect=[1.0, old_error])
        )
        assert (drift(trained, task, "cat") > 0) == similar


def test_lamol_weighs_answers_and_whole_rows_and_keeps_only_rows_with_a_label(monkeypatch):
    batch = collate([Tokens([5, 6, 7], [False, False, True]), Tokens([5, 6], [False, True])])
    weights = rehearsal.Lamol(rehearsal.LamolSettings(weight=0.3)).weigh_targets(0, None, batch)
    assert torch.allclose(weights, torch.tensor([[0.1, 0.6, 0], [0.6, 0, 0]]))
    encoder = Encoder(tiny.tokenizer())
    row = rehearsal.as_tokens("t", Labelled("a dog", "yes"), encoder, 9)
    assert encoder.decode(row.ids) == "Task t: a dog\nAnswer: yes<eos>"
    written = [
        row.ids[len(rehearsal.task_prefix("t", encoder)) :],
        encoder.bare(" a cat\nAnswer: maybe"),
        encoder.bare(" a"),
    ]
    monkeypatch.setattr(rehearsal, "generate", lambda *_: written)
    assert rehearsal.generate_rows(None, None, encoder, "t", ["no", "yes"], 3, 9, 0) == [
        Labelled("a dog", "yes")
    ]
