"""`check --stress`, against `tune`, plain transformers, SciPy and worked numbers."""

import json
import random

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from scipy.stats import bootstrap
from transformers import AutoModelForCausalLM

import keeptune
from keeptune import InputError, RunError
from keeptune.inputs.examples import Batches
from keeptune.measure.statistics import survival
from keeptune.models.placement import Placement
from keeptune.models.source import ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import ItemScore

pytestmark = pytest.mark.usefixtures("no_charts")
LEARN = tiny.invoices(20, seed=5)
SMALL = {"probe_tokens": 600, "max_length": 48}


def recipes(count):
    """A third domain, new to both models."""
    draws = random.Random(0)
    return [" + ".join(draws.choices(["ZUG", "WOK", "JAM", "FIG", "KOHL"], k=6)) for _ in range(count)]


@pytest.fixture(scope="module")
def learn(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "new.jsonl", LEARN)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("private") / "<i>[red].jsonl", recipes(120))


def item(base, tuned, stressed, right=(None, None, None)):
    tops = [False] * len(base)
    losses = {"loss_before": base, "loss_after": tuned, "loss_stressed": stressed}
    rights = dict(zip(["right_before", "right_after", "right_stressed"], right, strict=True))
    return ItemScore(probe="p", line=1, top_before=tops, top_after=tops, **losses, **rights)


def test_the_share_is_of_the_total_gain():
    found = survival(
        [
            item([4, 4, 4], [1, 1, 1], [2, 2, 2], (False, True, True)),
            item([4], [3], [5], (False, True, False)),
        ]
    )
    assert (found.loss_base, found.loss_tuned, found.loss_stressed, found.share) == (4, 1.5, 2.75, 0.5)
    assert found.share_interval == pytest.approx((-1, 2 / 3))
    assert (found.accuracy_base, found.accuracy.before, found.accuracy.after) == (0, 1, 0.5)
    assert survival([item([4], [2], [3])]).share_interval is None


def test_the_interval_agrees_with_scipy():
    draws = np.random.default_rng(1)
    gained = draws.gamma(2, size=60)
    left = 0.4 * gained + draws.normal(0, 0.3, 60)
    found = survival([item([20], [20 - a], [20 - b]) for a, b in zip(gained, left, strict=True)])
    expected = bootstrap(
        (left, gained), lambda a, b, axis: a.sum(axis) / b.sum(axis), paired=True, method="percentile", rng=2
    )
    assert found.share_interval == pytest.approx(tuple(expected.confidence_interval), abs=0.004)


@pytest.mark.parametrize("tuned", [[4, 4, 4], [5, 5, 5], [1, 5, 5]], ids=["equal", "worse", "unclear"])
def test_no_gain_has_no_share(tuned):
    found = survival([item([4], [loss], [6]) for loss in tuned])
    assert (found.share, found.share_interval, found.loss_stressed) == (None, None, 6)


def test_the_copy_is_what_a_plain_tune_would_give(tmp_path, base, forgetful, learn, other):
    options = {"eval_learn": learn, "budget": "2%", **SMALL}
    result = keeptune.check(base, forgetful, stress=other, stress_steps=12, **options)
    stress, probe = result.stress, result.stress.probes["new"]
    tuned = keeptune.tune(forgetful / "model", other, tmp_path, method="plain", steps=12, lora=0, **SMALL)
    losses = [
        tiny.plain_loss(AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer(), LEARN)
        for folder in (base, forgetful / "model", tmp_path / "model")
    ]
    assert [probe.loss_base, probe.loss_tuned, probe.loss_stressed] == pytest.approx(losses, abs=1e-4)
    assert probe.share == pytest.approx((losses[0] - losses[2]) / (losses[0] - losses[1]), abs=1e-4)
    assert probe.share_interval[0] < probe.share < probe.share_interval[1] < 1
    assert stress.held_out.change == pytest.approx(tuned.probes["held-out"].change, abs=1e-4)
    own = {"data", "seconds", "epochs", "rows_read"}
    assert stress.training.model_dump(exclude=own) == tuned.training.model_dump(exclude=own)
    assert result.model_copy(update={"stress": None}) == keeptune.check(base, forgetful, **options)


@pytest.mark.parametrize(("free", "rank"), [(1 << 40, 0), (0, 16)])
def test_a_loaded_adapter_is_merged_and_left_as_it_was(monkeypatch, base, learn, other, free, rank):
    monkeypatch.setattr(Placement, "free_bytes", lambda _: free)
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    stress = keeptune.check(base, model, eval_learn=learn, stress=other, stress_steps=2, **SMALL).stress
    assert stress.training.lora == rank
    assert stress.held_out.improved
    assert model.state_dict().keys() == weights.keys()
    assert all(torch.equal(weights[name], weight) for name, weight in model.state_dict().items())


def test_no_row_of_a_probe_is_trained_on(tmp_path, monkeypatch, base, forgetful, learn, old_file):
    fresh, seen, draw = set(recipes(20)), set(), Batches.__call__

    def watched(self, step):
        batch = draw(self, step)
        seen.update(tiny.tokenizer().batch_decode(batch.inputs["input_ids"], skip_special_tokens=True))
        return batch

    monkeypatch.setattr(Batches, "__call__", watched)
    rows = [*sorted(fresh), {"text": ""}, *LEARN, *tiny.sentences(30, seed=1)]
    # Probes this small hold a few rows of their files, and the others must stay out too.
    result = keeptune.check(
        base,
        forgetful,
        eval_learn=learn,
        eval_keep=old_file,
        stress=tiny.write_rows(tmp_path / "mixed.jsonl", rows),
        probe_tokens=150,
        config={"stress_steps": 1, "stress_batch_size": 100},
    )
    assert seen < fresh
    assert len(seen) == result.stress.training.rows == len(fresh) - result.stress.held_out.items
    assert any("leaves out 50 of the rows" in warning for warning in result.warnings)
    assert any("cannot be used" in warning and "line 21" in warning for warning in result.warnings)


def test_a_run_that_learns_nothing_or_is_not_measured_says_so(cli, tmp_path, base, learn, other):
    (tmp_path / "idle.toml").write_text("stress_lr = 1e-30")
    given = "check", base, base, "--eval-learn", learn, "--probe-tokens", 150, "--stress-steps", 1, "--stress"
    _, out, err = cli(*given, other, "--config", tmp_path / "idle.toml")
    assert "did not measurably learn" in err
    assert all(words in " ".join(out.split()) for words in ("undefined", "says little", "<i>[red].jsonl"))
    _, out, err = cli(*given, tiny.write_rows(tmp_path / "few.jsonl", recipes(3)), "--json")
    assert "too few different rows" in err
    assert json.loads(out)["stress"]["held_out"] is None


def test_the_folder_holds_the_run_and_knows_it_from_others(tmp_path, base, forgetful, other):
    cloze = [{"context": text[:12], "continuation": text[12]} for text in LEARN]
    options = {"eval_learn": {"cloze": cloze}, "out": tmp_path, "text": False, "probe_tokens": 300}
    result = keeptune.check(base, forgetful, stress=other, **options)
    folder, probe = RunFolder(tmp_path), result.stress.probes["cloze"]
    assert result.stress.training.steps == folder.manifest().settings["stress_steps"] == 30
    assert survival([item for item in folder.run_data().items if item.probe == "cloze"]) == probe
    assert probe.accuracy.before == result.probes["cloze"].accuracy.after
    page = folder.report.read_text()
    assert f"<td>{probe.loss_stressed:.3f}</td>" in page and "Accuracy under stress" in page
    assert "&lt;i&gt;[red].jsonl" in page and other.parent.name not in page

    assert keeptune.check(base, forgetful, stress=other, **options) == result
    for change, difference in [
        ({"stress": other, "stress_steps": 5}, "stress_steps was not set"),
        ({"stress": [{"text": text} for text in recipes(9)]}, "stress data has changed"),
        ({}, "stress data is gone"),
    ]:
        with pytest.raises(InputError, match=difference):
            keeptune.check(base, forgetful, **options, **change)


def test_bad_input_is_named_before_any_model_is_run(tmp_path, monkeypatch, base, learn, other):
    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    prompted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), prompt)
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("a model was loaded"))
    for tuned, options, message in [
        (base, {"stress": other, "eval_learn": None}, "Give --eval-learn"),
        (base, {"stress_steps": 30}, "--stress-steps has no stress run"),
        (base, {"config": {"stress_lora": 0}}, "stress_lora in the config has no stress run"),
        (base, {"stress": other, "stress_steps": 0}, "--stress-steps cannot be 0"),
        (base, {"stress": tmp_path / "absent.jsonl"}, "absent.jsonl"),
        (base, {"stress": learn}, "Every usable row of .*new.jsonl is in a probe"),
        (prompted, {"stress": other}, "is a prompt"),
    ]:
        with pytest.raises(InputError, match=message):
            keeptune.check(base, tuned, **{"eval_learn": learn, "probe_tokens": 150} | options)


def test_a_run_that_diverges_names_its_own_rate(base, learn, other):
    with pytest.raises(RunError, match=r"Lower stress_lr"):
        keeptune.check(base, base, eval_learn=learn, stress=other, config={"stress_lr": 1e30}, **SMALL)
