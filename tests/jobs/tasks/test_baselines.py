"""Each baseline, by the property that defines it."""

from unittest.mock import Mock, patch

import pytest
import tiny
import torch
from sklearn.linear_model import Ridge

from keeptune.inputs.batch import collate
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.rows import Labelled
from keeptune.jobs.tasks.methods import TASK_METHODS, lamol, owm, rehearsal, ucl
from keeptune.jobs.tasks.methods.likeness import left_out_error


def shared(pupil):
    return torch.cat([weight.detach().flatten() for weight in pupil.model.body.shared().values()])


def drift(student, spec, own=None):
    """How far the second task moves the first one's logits."""
    pupil, rows = student(spec, own=own), student.task(0).test
    before = pupil.logits("t0", rows)
    with patch("keeptune.jobs.tasks.learning.head_helps"):  # with a wrong head, the shared weights must turn
        pupil.learn([student.task(1)])
    return float((pupil.logits("t0", rows) - before).abs().mean())


@pytest.mark.parametrize("encoder", ["adapter", "full", "frozen"])
def test_naive_training_moves_old_answers_and_separate_weights_do_not(student, encoder):
    assert drift(student, f"naive@{encoder}") > 0.01
    assert drift(student, f"separate@{encoder}") == drift(student, f"chained@{encoder}") == 0


def test_separate_starts_anew_and_chained_from_the_last(student):
    for method, same in ("separate", True), ("chained", False):
        alone = student(method, tasks=0)
        alone.learn([student.task(1)])
        assert torch.equal(shared(student(method, tasks=2)), shared(alone)) == same
    assert torch.equal(shared(student("chained", tasks=2)), shared(student("naive", tasks=2)))


def test_a_warm_head_is_kept_only_if_its_labels_mean_the_same(student):
    for number, kept in (1, False), (2, True):
        warm, cold = (student("chained", epochs=4, warm_heads=one) for one in (True, False))
        for pupil in warm, cold:
            pupil.learn([student.task(number)])
        assert torch.equal(warm.model.heads[1].weight, cold.model.heads[1].weight) != kept
        assert warm.score(student.task(number)).accuracy == 1


def test_only_an_encoder_that_is_trained_has_dropout(student):
    bodies = (student(f"naive@{mode}", tasks=0).model.train().body for mode in ("adapter", "frozen", "full"))
    assert [body.encoder.training for body in bodies] == [False, False, True]


def test_wide_adapters_get_a_lower_rate(student):
    rates = [student("chained", tasks=0, lr=None, width=width).lr for width in (16, 64, 1024)]
    assert rates == pytest.approx([1e-3, 1e-3, 2.5e-4])


def test_joint_training_learns_opposite_tasks_at_once(student):
    pupil = student("joint", tasks=0, epochs=4)
    pupil.learn([student.task(0), student.task(1)])
    assert [pupil.score(student.task(number)).accuracy for number in (0, 1)] == [1, 1]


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
def test_a_strong_protection_halves_the_harm(student, method, strong):
    assert drift(student, method, strong) < drift(student, "naive") / 2


def test_replay_goes_on_learning_the_old_task_from_its_kept_rows(student):
    def old_loss(spec):
        rows = student.task(0).train
        logits = student(spec, tasks=2, epochs=3).logits("t0", rows)
        return torch.nn.functional.cross_entropy(
            logits, torch.tensor([int(row.label == "yes") for row in rows])
        )

    assert old_loss("replay") < old_loss("naive")


@pytest.mark.parametrize(("method", "zero"), [("l2", "strength"), ("ewc", "strength")])
def test_a_penalty_of_zero_is_naive_training(student, method, zero):
    assert torch.equal(shared(student(method, tasks=2, own={zero: 0})), shared(student("naive", tasks=2)))


def test_ewc_squares_each_rows_gradient(student, monkeypatch):
    monkeypatch.setattr(torch, "multinomial", lambda *_, **__: torch.tensor([0]))
    pupil = student("ewc@frozen")
    bias, squares = pupil.model.body.plugins[0].down.bias, []
    for row in student.task(0).train:
        inputs = pupil._tokenizer(row.text, return_tensors="pt", truncation=True, max_length=24)
        squares.append(torch.autograd.grad(pupil.model(dict(inputs), 0).log_softmax(-1)[0, 0], bias)[0] ** 2)
    assert torch.allclose(pupil.memory["plugins.0.down.bias"], torch.stack(squares).mean(0), rtol=1e-3)


def test_a_gem_removes_only_what_opposes_the_old_rows(student):
    for gradient, expected in ([1.0, -2.0], [1, 0]), ([1.0, 2.0], [1, 2]):
        gradients = [torch.tensor(gradient)]
        rehearsal.project(gradients, [torch.tensor([0.0, 3.0])])
        assert gradients[0].tolist() == pytest.approx(expected, abs=1e-6)
    pupil = student("a-gem", tasks=2, own={"rows": 3})
    assert pupil.memory["task"].tolist() == [0, 0, 0, 1, 1, 1]
    assert not torch.equal(shared(pupil), shared(student("naive", tasks=2)))


def test_owm_blocks_the_inputs_that_were_seen():
    assert owm.projection(torch.diag(torch.tensor([2.0, 0.0])), 0.01).diagonal().tolist() == pytest.approx(
        [1 / 201, 1]
    )


def test_ucl_holds_a_weight_by_the_surer_of_its_two_units():
    change, mean = torch.tensor([[1.0, 1.0]]), torch.tensor([[2.0, 0.0]])
    penalty = ucl.mean_penalty(
        change, mean, fed=torch.tensor([0.5]), read=torch.tensor([1.0, 0.25]), first=1.0
    )
    assert penalty.item() == (2**2 + 4**2) / 2 + (2 / 0.5) ** 2


def test_cat_compares_left_out_errors_and_frees_only_similar_tasks(student, monkeypatch):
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
            "keeptune.jobs.tasks.methods.cat.left_out_error", Mock(side_effect=[1.0, old_error])
        )
        assert (drift(student, "cat") > 0) == similar


def test_lamol_weighs_answers_and_whole_rows_and_keeps_only_rows_with_a_label(monkeypatch):
    batch = collate([Tokens([5, 6, 7], [False, False, True]), Tokens([5, 6], [False, True])])
    weights = lamol.Lamol(lamol.LamolSettings(weight=0.3)).weigh_targets(0, None, batch)
    assert torch.allclose(weights, torch.tensor([[0.1, 0.6, 0], [0.6, 0, 0]]))
    encoder = Encoder(tiny.tokenizer())
    row = lamol.as_tokens("t", Labelled("a dog", "yes"), encoder, 9)
    assert encoder.decode(row.ids) == "Task t: a dog\nAnswer: yes<eos>"
    written = [
        row.ids[len(lamol.opening("t", encoder)) :],
        encoder.bare(" a cat\nAnswer: maybe"),
        encoder.bare(" a"),
    ]
    monkeypatch.setattr(lamol, "generate", lambda *_: written)
    assert lamol.written_rows(None, None, encoder, "t", ["no", "yes"], 3, 9, 0) == [Labelled("a dog", "yes")]


def test_every_method_runs_on_each_encoder_that_it_offers(student):
    for name in "l2", "ewc", "der++", "a-gem", "owm", "ucl":
        for encoder in TASK_METHODS[name].encoders[1:]:
            pupil = student(f"{name}@{encoder}", tasks=2, epochs=1, batch_size=16)
            assert pupil.logits("t1", student.task(1).test).isfinite().all()
