"""The length and the learning rate that a run chooses when it is given neither."""

import json
from collections import Counter

import pytest
import tiny
import torch
from stopping import interrupted

import keeptune
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import Tokens
from keeptune.jobs.tune import estimate, learning_rate, training
from keeptune.jobs.tune.learning_rate import checked_lr
from keeptune.methods.observers import is_flat
from keeptune.models.objectives import Prediction
from keeptune.runs.folder import RunFolder
from keeptune.setup.defaults import raised_lr, short_run_lr
from keeptune.train.gradients import Gradients
from keeptune.train.method import Stage

pytestmark = pytest.mark.usefixtures("no_charts")
PLAIN = {"method": "plain", "probe_tokens": 0}


@pytest.fixture
def seen(monkeypatch):
    counts, compute = Counter(), Gradients.compute
    monkeypatch.setattr(
        Gradients, "compute", lambda *given: counts.update(given[2].row_ids.tolist()) or compute(*given)
    )
    return counts


@pytest.mark.parametrize(
    ("losses", "flat"),
    [
        ([3, 2, 2], False),  # too few readings
        ([3, 2, 1.995, 2.1], True),
        ([3, 2, 1.98, 2.1], False),  # 2% of the gain
        ([5, 0.2, 0.18, 0.2], False),  # little of the gain, but a tenth of what is left
        ([5, 0.002, 0.001, 0.0005], True),
    ],
)
def test_learning_is_flat_when_two_readings_add_next_to_nothing(losses, flat):
    assert is_flat(losses) == flat


def test_a_run_that_has_stopped_learning_ends_early_with_every_row_read(tmp_path, monkeypatch, seen, base):
    rows = [{"text": text} for text in tiny.sentences(128, seed=3)]  # nothing that it does not know
    result = keeptune.tune(base, rows, tmp_path / "a", lr=1e-5, **PLAIN)
    assert result.training.steps == 48  # an epoch and a half, of three
    assert len(seen) == 128
    rates = [step.lr for step in RunFolder(tmp_path / "a").run_data().log]
    assert rates[32:] == pytest.approx([1e-5 * 64 / 91 * (16 - step) / 16 for step in range(16)])
    interrupted(
        monkeypatch, lambda: keeptune.tune(base, rows, tmp_path / "b", lr=1e-5, checkpoint_every=36, **PLAIN)
    )
    assert tiny.same_weights(tmp_path / "a", tmp_path / "b")
    assert keeptune.tune(base, rows, tmp_path / "c", lr=1e-5, epochs=2, **PLAIN).training.steps == 64


def test_a_run_that_still_learns_continues_and_its_validation_rows_rejoin(tmp_path, seen, base):
    rows = [{"text": text} for text in tiny.invoices(128)]
    assert keeptune.tune(base, rows, tmp_path, lr=1e-3, **PLAIN).training.steps == 96
    assert Counter(seen.values()) == {3: 115, 1: 13}


def test_few_rows_with_many_copies_are_never_set_aside(tmp_path, seen, base):
    keeptune.tune(base, [{"text": text} for text in tiny.invoices(10) * 10], tmp_path, lr=1e-5, **PLAIN)
    assert Counter(seen.values()) == {3: 100}


@pytest.mark.parametrize(("steps", "factor"), [(3, 2), (50, 1.6), (81, 1)])
def test_a_short_run_on_labels_has_a_higher_learning_rate(tmp_path, monkeypatch, chat, steps, factor):
    monkeypatch.setattr("keeptune.setup.defaults.learning_rate", lambda *_: 1e-5)
    rows = [{"prompt": text, "completion": "Q"} for text in tiny.invoices(20)]
    assert keeptune.tune(chat, rows, tmp_path / "a", steps=steps, **PLAIN).training.lr == pytest.approx(
        factor * 1e-5
    )


@pytest.mark.parametrize(
    ("rows", "options", "factor"),
    [
        (18, {}, 3),  # twice for its few steps, and the root of 18 / 8 for all its rows in each
        (64, {}, 4),
        (64, {"batch_size": 32, "steps": 100}, 1.6),
        (64, {"method": "durable"}, 6),
        (64, {"lora": 4}, 3),
    ],
)
def test_a_short_run_on_labels_has_a_higher_learning_rate_still_in_large_batches(
    tmp_path, monkeypatch, chat, rows, options, factor
):
    monkeypatch.setattr("keeptune.setup.defaults.learning_rate", lambda *_: 1e-5)
    taught = [{"prompt": text, "completion": "Q"} for text in tiny.invoices(rows)]
    result = keeptune.tune(chat, taught, tmp_path, **PLAIN | {"steps": 3, "batch_size": 64} | options)
    assert result.training.lr == pytest.approx(factor * 1e-5)


@pytest.mark.parametrize(("steps", "lr"), [(40, 3e-3), (64, 1.5e-3), (80, 1e-3)])
def test_only_an_adapters_short_run_may_pass_the_highest_learning_rate(steps, lr):
    assert (short_run_lr(1e-3, steps, lora=16), short_run_lr(1e-3, steps, lora=0)) == (lr, 1e-3)
    assert raised_lr(lr, 1) == lr


def test_a_short_run_on_free_text_has_the_usual_learning_rate(tmp_path, monkeypatch, chat):
    monkeypatch.setattr("keeptune.setup.defaults.learning_rate", lambda *_: 1e-5)
    rows = [{"prompt": "Well?", "completion": text} for text in tiny.sentences(20)]
    assert keeptune.tune(chat, rows, tmp_path, steps=3, **PLAIN).training.lr == 1e-5


def test_a_short_run_on_documents_has_the_usual_learning_rate(tmp_path, monkeypatch, chat, new_file):
    monkeypatch.setattr("keeptune.setup.defaults.learning_rate", lambda *_: 1e-5)
    assert keeptune.tune(chat, new_file, tmp_path / "b", steps=3, **PLAIN).training.lr == 1e-5


@pytest.mark.parametrize(("model", "expected"), [("base", 1e-5), ("chat", 2e-5)])
def test_a_lowered_learning_rate_is_raised_only_for_a_chat_model(
    tmp_path, monkeypatch, request, model, expected
):
    monkeypatch.setattr(training, "checked_lr", lambda *_: 1e-5)
    rows = [{"prompt": text, "completion": "Q"} for text in tiny.invoices(20)]
    result = keeptune.tune(request.getfixturevalue(model), rows, tmp_path, steps=3, **PLAIN)
    assert result.training.lr == expected


def test_a_long_run_reads_every_row_and_says_how_to_shorten_it(tmp_path, monkeypatch, capsys, seen, base):
    monkeypatch.setattr(estimate, "_PATIENT_SECONDS", 1e-9)
    monkeypatch.setattr("keeptune.models.source.ModelSource.parameters", 10**10)
    keeptune.tune(
        base, [{"text": text} for text in tiny.invoices(220)], tmp_path, lora=0, batch_size=2, **PLAIN
    )
    assert Counter(seen.values()) == {1: 220}
    assert "For a shorter run, --steps 1 " in capsys.readouterr().err


class Distance:
    def split(self, batch):
        return [batch]

    def predict(self, model, batch):
        return Prediction((model.weight[0] - batch.targets) ** 2, None)


@pytest.mark.parametrize(("best", "expected"), [(5.0, 0.8), (0.7, 0.8), (0.21, 0.2), (1e-6, 0.05)])
def test_the_rate_is_halved_while_a_step_overshoots(best, expected):
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data[:] = 0.1
    batch = Batch({}, torch.tensor([0.1 + best]), torch.ones(1), torch.zeros(1))
    assert checked_lr(model, Stage(2, 0, Distance(), lambda _: batch), 0.8) == expected
    assert model.weight == torch.tensor(0.1) and model.weight.grad is None


def test_the_halving_goes_on_while_a_step_and_its_half_both_wreck_the_model():
    class Capped(Distance):
        def predict(self, model, batch):
            return Prediction(((model.weight[0] - batch.targets) ** 2).clamp(max=0.05), None)

    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data[:] = 0
    batch = Batch({}, torch.tensor([0.1]), torch.ones(1), torch.zeros(1))
    assert checked_lr(model, Stage(2, 0, Capped(), lambda _: batch), 0.8) == 0.1


@pytest.mark.parametrize(
    ("labels", "text", "expected"), [(False, 5, 0.1), (True, 5, 0.8), (True, 0.4, 0.4), (True, 0.01, 0.1)]
)
def test_labels_lower_the_rate_only_as_far_as_their_prompts_do(labels, text, expected):
    class ByToken(Distance):
        """The label, token 1, wants a step of 0.1. What the rows share, token 2, wants none."""

        def predict(self, model, batch):
            wanted = torch.tensor([0, 0.1, 0, text, text])[batch.targets]
            return Prediction(batch.at_targets(model.weight[0] - wanted) ** 2, None)

    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data[:] = 0
    rows = [[2] * 40 + [token] * 30 + [2] * 70 + [1] for token in (3, 4)]
    batch = collate([Tokens(ids, [token == 1 for token in ids]) for ids in rows])
    assert checked_lr(model, Stage(2, 0, ByToken(), lambda _: batch), 0.8, labels) == expected


@pytest.mark.parametrize(("answers", "trials"), [(["Yes", "No"] * 25, 2), ([*map(str, range(25))] * 2, 1)])
def test_only_a_job_of_labels_has_a_second_trial(tmp_path, monkeypatch, chat, answers, trials):
    tried, found = learning_rate._tried, []
    monkeypatch.setattr(learning_rate, "_tried", lambda *given: found.append(tried(*given)) or 1e-6)
    rows = [{"prompt": text, "completion": one} for text, one in zip(tiny.invoices(50), answers, strict=True)]
    keeptune.tune(chat, rows, tmp_path, steps=2, **PLAIN)
    assert len(found) == trials


def test_a_default_rate_that_wrecks_the_model_is_lowered_and_stored(tmp_path, monkeypatch, base, new_file):
    monkeypatch.setattr("keeptune.setup.defaults.learning_rate", lambda *_: 0.4)
    options = PLAIN | {"steps": 4, "checkpoint_every": 2}
    chosen = interrupted(
        monkeypatch, lambda: keeptune.tune(base, new_file, tmp_path / "a", **options)
    ).training.lr
    assert chosen < 0.2
    assert json.loads((tmp_path / "a" / "run.json").read_text())["settings"]["lr"] == chosen
    keeptune.tune(base, new_file, tmp_path / "b", lr=chosen, **options)
    assert tiny.same_weights(tmp_path / "a", tmp_path / "b")
    assert keeptune.tune(base, new_file, tmp_path / "c", lr=0.4, **options).training.lr == 0.4
