"""`durable` against plain transformers and torch's own Adam."""

import copy

import pytest
import torch

import keeptune
from keeptune.errors import InputError
from keeptune.jobs.tune.inputs import tune_settings
from keeptune.methods.durable import Durable

RATE = 1e-2


@pytest.fixture
def prepared(language_model):
    def make(lora=0, **settings):
        model, stage = language_model(lora)
        method = Durable(Durable.Settings(min_tokens=32, directions=0, **settings))
        method.prepare(model, stage)
        method.adjust_gradients(0, model, dict)
        return model, stage, method, torch.optim.SGD(model.parameters(), RATE)

    return make


def mean_loss(model, rows, token_losses):
    return torch.cat([token_losses(model, ids) for ids in rows]).mean()


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("lora", [0, 2])
def test_the_drift_is_what_adam_on_the_old_text_would_do(prepared, rows_of, token_losses, lora):
    model, _, method, optimizer = prepared(lora, pace=0.1, horizon=4)
    start, later = copy.deepcopy(trained(model)), copy.deepcopy(model)
    adam = torch.optim.Adam(trained(later).values(), 0.1 * RATE, betas=(0.0, 0.95))
    for step in range(3):
        method.before_step(step, optimizer)
        adam.zero_grad()
        mean_loss(later, rows_of(method._replay.batch(step)), token_losses).backward()
        for name, weight in trained(later).items():
            weight.data = weight.data.lerp(start[name].data, 1 / 4)
        adam.step()
    drift = torch.cat([method.state()[f"drift/{name}"].flatten() for name in start])
    wanted = torch.cat([(weight - start[name]).flatten() for name, weight in trained(later).items()])
    assert (drift - wanted).norm() < 0.01 * wanted.norm()
    assert all(
        torch.equal(weight, start[name]) and weight.grad is None for name, weight in trained(model).items()
    )


def test_the_second_gradient_is_the_new_datas_at_the_drifted_weights(prepared, rows_of, token_losses):
    model, stage, method, optimizer = prepared(strength=0.0, ahead=2.0, pace=1.0)
    method.before_step(0, optimizer)
    start, drifted = copy.deepcopy(trained(model)), copy.deepcopy(model)
    for name, weight in trained(drifted).items():
        weight.data += method.state()[f"drift/{name}"]
    (2 * mean_loss(drifted, rows_of(stage.batches(1))[::2], token_losses)).backward()
    for loss in method.extra_losses(1, model):
        loss.backward()
    for name, weight in trained(model).items():
        assert torch.equal(weight, start[name])
        torch.testing.assert_close(weight.grad, drifted.get_parameter(name).grad, atol=1e-5, rtol=1e-3)


def test_the_pace_follows_the_peak_rate_of_a_scheduled_group(prepared):
    model, _, method, _ = prepared(pace=0.5)
    optimizer = torch.optim.AdamW([{"params": model.parameters(), "lr": 2e-5}])
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.01)
    method.before_step(0, optimizer)
    drifts = [one for key, one in method.state().items() if key.startswith("drift/")]
    assert max(float(one.abs().max()) for one in drifts) == pytest.approx(1e-5, rel=1e-3)


def test_16_bit_weights_are_refused(language_model):
    model, stage = language_model(0)
    with pytest.raises(InputError, match="float32"):
        Durable(Durable.Settings(min_tokens=32, ahead=1.0)).prepare(model.bfloat16(), stage)


def test_anchor_data_is_its_old_text_too():
    settings = tune_settings(
        {"methods": {"durable": {"pace": 0.5}}}, {"method": ["durable"], "anchor_data": "old.jsonl"}
    )
    assert settings.methods == {"durable": {"pace": 0.5, "data": "old.jsonl"}}


def test_it_looks_ahead_and_plans_memory_for_that_only_when_asked():
    tables = {}, {"pace": 0.5}, {"horizon": 9, "ahead": 0.0}
    methods = [Durable(Durable.Settings(**table)) for table in tables]
    assert [(one.settings.ahead, one.copies) for one in methods] == [(0, 0), (1, 5), (0, 0)]


@pytest.mark.usefixtures("no_charts")
def test_it_triples_the_default_learning_rate_and_no_given_one(tmp_path, monkeypatch, base, new_file):
    monkeypatch.setattr("keeptune.setup.defaults.learning_rate", lambda *_: 1e-5)

    def rate(method, lr):
        options = {"steps": 1, "probe_tokens": 0, "config": {"methods": {method: {"min_tokens": 32}}}}
        out = tmp_path / f"{method} {lr}"
        return keeptune.tune(base, new_file, out, method=method, lr=lr, **options).training.lr

    assert [rate("anchor", None), rate("durable", None), rate("durable", 2e-5)] == [1e-5, 3e-5, 2e-5]
