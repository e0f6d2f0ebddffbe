import json
import math

import pytest
import tiny
from stopping import interrupted
from transformers import AutoModelForCausalLM, AutoTokenizer

import keeptune
from keeptune import InputError
from keeptune.inputs.encode import Encoder, document
from keeptune.measure.probes import Item, Probe, builtin_probes
from keeptune.measure.steering import Drift, general_rows, split_steering_rows
from keeptune.methods.budget import Control, largest_share, next_control
from keeptune.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_charts")
RUN = {"steps": 30, "batch_size": 4, "max_length": 32, "lr": 5e-3, "probe_tokens": 600, "text": False}
BRIEF = tiny.QUICK | {"probe_tokens": 100, "text": False}
WEAK = {
    "methods": {"anchor": {"strength": 0.02, "min_tokens": 64, "trim": 0, "directions": 0, "momentum": 0.9}}
}


@pytest.fixture(scope="module")
def keep_file(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("keep") / "old.jsonl", tiny.sentences(90, seed=1))


def probe(rows):
    return Probe("p", "keep", [Item(line, [document([row, row])]) for line, row in enumerate(rows)])


# A quarter of the squared rates is spent, and there is room for a drift of 0.04.
@pytest.mark.parametrize(
    ("grown", "pressure", "rate"),
    [(0.01, 1, 1), (0.0025, 0.5, 1), (-0.01, 0.5, 1), (0.0225, 1.5, 2 / 3), (0.04, 2, 0.5), (9.0, 2, 0.2)],
)
def test_the_control_follows_the_forecast_within_bounds(grown, pressure, rate):
    assert next_control(Control(0, 1, 1), 5, grown, 0.04, 1, 3) == pytest.approx((5, pressure, rate))


def test_a_slowed_run_speeds_up_to_use_the_room_that_is_left():
    control = next_control(Control(2, 8, 0.25), 5, 0.01, 0.04, 0.5, 6)
    assert 0.01 + 0.01 / 0.5 * control.lr_factor**2 * 6 == pytest.approx(0.04)


@pytest.mark.parametrize(("whole", "power"), [(0.03, 2), (0.08, 2), (0.08, 3), (0.04, 1), (0.06, 1)])
def test_a_shortened_update_spends_nearly_all_of_the_limit(whole, power):
    def read(share):
        return Drift({}, {"rows": whole * share**power})

    share, drift = largest_share(read, read(1), 0.02, 0.3)
    assert 0.019 <= whole * share**power == drift.bound <= 0.02


@pytest.mark.parametrize(("whole", "expected"), [(0.01, 1), (5.0, 0.3)])
def test_an_update_is_shortened_no_further_than_it_must_or_may(whole, expected):
    def read(share):
        return Drift({}, {"rows": whole * share**2})

    assert largest_share(read, read(1), 0.02, 0.3)[0] == expected


LABELLED = [{"prompt": text, "completion": "Q"} for text in tiny.invoices(100)]


@pytest.mark.slow
def test_spill_over_raises_the_protection_though_perplexity_has_room(tmp_path, chat):
    options = {"budget": "9000%", "steps": 30, "lr": 1e-2, "probe_tokens": 400}
    steered, unsteered = (
        keeptune.tune(chat, LABELLED, tmp_path / str(on), config=WEAK | {"behaviour": on}, **options).steering
        for on in (True, False)
    )
    assert "spill-over" in steered.answers
    assert unsteered.pressure[-1][1] < 1 < steered.pressure[-1][1]


@pytest.mark.slow
def test_repair_mends_answers_though_perplexity_has_room(tmp_path, chat):
    options = {"steps": 60, "lr": 1e-2, "probe_tokens": 400}
    plain = keeptune.tune(chat, LABELLED, tmp_path / "plain", method="plain", **options)
    mended = keeptune.repair(
        chat, tmp_path / "plain", LABELLED, tmp_path / "mended", budget="9000%", **options
    )
    assert plain.spillover.after > 0.9
    assert mended.spillover.after < 0.1
    assert mended.task.after == mended.repair.task.after == 1


@pytest.mark.parametrize(
    ("sample", "file", "sizes"), [(20, 30, (20, 10)), (30, 30, (20, 10)), (12, 12, (12, 0))]
)
def test_rows_that_steer_do_not_verify(sample, file, sizes):
    verifying, steering = split_steering_rows(probe(range(sample)), probe([*range(file), 0, 1]))
    steering = steering.items if steering else []
    assert (len(verifying.items), len(steering)) == sizes
    assert not any(one.parts == other.parts for one in steering for other in verifying.items)


def test_the_general_steering_rows_are_in_no_built_in_probe(chat):
    encoder = Encoder(AutoTokenizer.from_pretrained(chat))
    steering = [item.parts for item in general_rows(encoder, 512, 10**6).items]
    assert len(steering) > 30
    assert not any(
        item.parts in steering for one in builtin_probes(encoder, 512, 10**6) for item in one.items
    )


def test_a_budget_holds_where_the_unsteered_run_breaks_it(tmp_path, base, new_file, keep_file):
    free, held = (
        keeptune.tune(base, new_file, tmp_path / name, eval_keep=keep_file, budget=limit, config=WEAK, **RUN)
        for name, limit in (("free", None), ("held", "2%"))
    )
    assert free.probes["old"].perplexity_change > 0.035
    assert held.budget.passed
    assert held.steering.pressure[-1][1] > 1
    step, factor = min(held.steering.rate, key=lambda pair: pair[1])
    usual, slowed = (RunFolder(tmp_path / name).run_data().log[step].lr for name in ("free", "held"))
    assert slowed == pytest.approx(factor * usual) and factor < 1
    assert held.probes["held-out"].change < 0.5 * free.probes["held-out"].change < 0
    # The same, by plain transformers and on rows that keeptune never saw.
    old, new = (
        tiny.plain_loss(
            AutoModelForCausalLM.from_pretrained(path), tiny.tokenizer(), tiny.sentences(60, seed=5)
        )
        for path in (base, tmp_path / "held" / "model")
    )
    assert math.expm1(new - old) < 0.025


def test_a_loose_budget_eases_the_protection(tmp_path, base, new_file):
    result = keeptune.tune(base, new_file, tmp_path, budget="500%", **BRIEF)
    assert result.steering.pressure[-1][1] < 1
    assert result.steering.share == 1


def test_the_rows_that_verify_steer_nothing(tmp_path, base, new_file):
    few = [tiny.write_rows(tmp_path / f"{seed}.jsonl", tiny.sentences(8, seed)) for seed in (1, 2)]
    for index, file in enumerate(few):
        result = keeptune.tune(base, new_file, tmp_path / str(index), eval_keep=file, budget="2%", **BRIEF)
    assert any("only verifies" in warning for warning in result.warnings)
    assert tiny.same_weights(tmp_path / "0", tmp_path / "1")


def test_a_budget_that_cannot_be_met_is_said_plainly(tmp_path, cli, base, new_file, keep_file):
    flags = "--steps", 6, "--lr", 0.1, "--probe-tokens", 400, "--eval-keep", keep_file, "--json"
    code, out, _ = cli("tune", base, new_file, "--out", tmp_path, "--budget", "0.1%", *flags)
    assert code == 1
    assert json.loads(out)["verdict"]["headline"].startswith("The budget could not be met.")


def test_a_method_with_no_strength_is_only_judged(tmp_path, capsys, base, new_file):
    for name, limit in ("a", None), ("b", "0.1%"):
        result = keeptune.tune(base, new_file, tmp_path / name, method="plain", budget=limit, **BRIEF)
    assert "only judges" in capsys.readouterr().err
    assert result.steering is None
    assert tiny.same_weights(tmp_path / "a", tmp_path / "b")


def test_a_steered_run_resumes_exactly(tmp_path, monkeypatch, base, new_file, keep_file):
    options = BRIEF | {"steps": 10, "eval_keep": keep_file, "budget": "1%", "config": WEAK}
    whole = keeptune.tune(base, new_file, tmp_path / "a", **options)
    resumed = interrupted(
        monkeypatch, lambda: keeptune.tune(base, new_file, tmp_path / "b", checkpoint_every=5, **options)
    )
    assert resumed.steering == whole.steering
    assert tiny.same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("lora", [0, 4])
def test_repair_meets_the_budget_and_keeps_more_than_any_edit(
    tmp_path, base, forgetful, new_file, keep_file, lora
):
    stored = (forgetful / "model" / "model.safetensors").read_bytes()
    result = keeptune.repair(
        base, forgetful, new_file, tmp_path, budget="5%", eval_keep=keep_file, lora=lora, **RUN
    )
    repair = result.repair
    assert repair.probes["old"].perplexity_change > 0.2
    assert result.budget.passed
    *edits, distilled = repair.edits
    assert distilled.chosen
    assert distilled.learning > max(edit.learning for edit in edits if edit.drift <= 0.05)
    models = [
        AutoModelForCausalLM.from_pretrained(path) for path in (base, forgetful / "model", tmp_path / "model")
    ]
    old, broken, mended = (
        tiny.plain_loss(model, tiny.tokenizer(), tiny.invoices(40, seed=3)) for model in models
    )
    assert repair.learning_kept == pytest.approx((old - mended) / (old - broken), abs=0.05)
    assert repair.learning_kept > 0.6
    assert (forgetful / "model" / "model.safetensors").read_bytes() == stored
    assert keeptune.report(tmp_path) == result


def test_a_model_within_its_budget_is_left_as_it_is(tmp_path, cli, base, forgetful, new_file):
    flags = "--probe-tokens", 100, "--no-text", "--json"
    code, out, _ = cli("repair", base, forgetful, new_file, "--out", tmp_path, "--budget", "9000%", *flags)
    assert code == 0
    assert [edit["name"] for edit in json.loads(out)["repair"]["edits"]] == ["unchanged"]
    assert tiny.same_weights(tmp_path, forgetful, 1e-6)
    assert not RunFolder(tmp_path).run_data().log


def test_repair_takes_an_adapter_and_resumes_exactly(tmp_path, monkeypatch, base, new_file, keep_file):
    keeptune.tune(
        base,
        new_file,
        tmp_path / "lora",
        method="plain",
        adapter=True,
        **RUN | {"lr": 2e-2, "probe_tokens": 0},
    )
    given = base, tmp_path / "lora" / "model", new_file
    options = RUN | {"steps": 4, "budget": "5%", "eval_keep": keep_file, "config": WEAK}
    keeptune.repair(*given, tmp_path / "a", **options)
    interrupted(monkeypatch, lambda: keeptune.repair(*given, tmp_path / "b", checkpoint_every=2, **options))
    assert tiny.same_weights(tmp_path / "a", tmp_path / "b")


def test_repair_refuses_what_it_cannot_mend(tmp_path, base, forgetful, dropout, new_file):
    with pytest.raises(InputError, match="--budget 2%"):
        keeptune.repair(base, forgetful, new_file, tmp_path)
    with pytest.raises(InputError, match="no learning to keep"):
        keeptune.repair(forgetful / "model", base, new_file, tmp_path, budget="2%", **BRIEF)
    with pytest.raises(InputError, match="differ in shape"):
        keeptune.repair(base, dropout, new_file, tmp_path, budget="2%", **BRIEF)


@pytest.mark.parametrize("method", ["replay", "l2-sp", "ewc"])
def test_a_tight_budget_changes_how_other_methods_train(tmp_path, base, new_file, method):
    config = {"methods": {method: {"tokens": 64} if method == "ewc" else {}}}
    for name, limit in ("a", None), ("b", "0.01%"):
        keeptune.tune(base, new_file, tmp_path / name, method=method, budget=limit, config=config, **BRIEF)
    free, held = (RunFolder(tmp_path / name).run_data().log[1].extra[method] for name in "ab")
    pressure = RunFolder(tmp_path / "b").result().steering.pressure[0][1]
    assert pressure != 1
    assert held == pytest.approx(pressure * free, rel=1e-4)
