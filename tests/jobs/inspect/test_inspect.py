import copy
import json
import math

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import keeptune
from keeptune.jobs.inspect import layers
from keeptune.jobs.inspect.activations import cka
from keeptune.jobs.inspect.records import FIGURES
from keeptune.jobs.inspect.weights import intruders
from keeptune.runs.records import Manifest

TEXTS = [*tiny.invoices(5), *tiny.sentences(4), "a dog"]  # of several lengths, under 256 tokens in all
PARTS = {"llama": ("layers", "down_proj"), "gpt2": ("h", "c_proj"), "bloom": ("h", "dense_4h_to_h")}


def inspect(before, after, texts=TEXTS, **options):
    rows = [{"text": text} for text in texts]
    return keeptune.inspect(before, after, data=rows, tokenizer=tiny.tokenizer(), **options)


def moved(model, size=0.03, only=""):
    changed, draws = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for name, weight in changed.named_parameters():
        if only in name:
            weight.data += size * torch.randn(weight.shape, generator=draws)
    return changed


def loss(model):
    return tiny.plain_loss(model, tiny.tokenizer(), TEXTS)


def entropy(shares):
    return -(shares * np.log(np.where(shares > 0, shares, 1))).sum(-1)


def hsic(x, y):
    """Song et al.'s unbiased estimator, as they write it."""
    k, m, n, ones = x @ x.T, y @ y.T, len(x), np.ones(len(x))
    k, m = k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
    totals = (ones @ k @ ones) * (ones @ m @ ones) / ((n - 1) * (n - 2))
    return (np.trace(k @ m) + totals - 2 / (n - 2) * (ones @ k @ m @ ones)) / (n * (n - 3))


def first_layer(model, family):
    """By transformers' own outputs, a row at a time: states, each query's attention, and neurons."""
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    blocks, down = PARTS[family]
    states, queries, neurons = [], [], []
    getattr(getattr(model.base_model, blocks)[0].mlp, down).register_forward_pre_hook(
        lambda _, inputs: neurons.append(inputs[0][0, 1:].abs().mean(0).numpy())
    )
    for text in TEXTS:
        ids = torch.tensor([tiny.tokenizer()(text)["input_ids"]])
        with torch.no_grad():
            output = model(ids, output_hidden_states=True, output_attentions=True)
        states.append(output.hidden_states[1][0, 1:].double().numpy())
        queries += [output.attentions[0][0, :, t, : t + 1].numpy() for t in range(1, ids.shape[1])]
    return np.concatenate(states), queries, np.mean(neurons, axis=0)


@pytest.mark.parametrize("family", PARTS)
def test_activation_figures_match_transformers_own_outputs(family):
    before = tiny.model(family, initializer_range=0.2)
    after = moved(before, 0.1)
    (x, old, _), (y, new, neurons) = first_layer(before, family), first_layer(after, family)
    expected = {
        "cka": hsic(x, y) / math.sqrt(hsic(x, x) * hsic(y, y)),
        "activation_shift": np.linalg.norm(y - x) / np.linalg.norm(x),
        "activation_cosine": np.mean((x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)),
        "activation_rms_before": np.sqrt(np.mean(x**2)),
        "activation_peak_after": np.abs(y).max(),
        "attention_entropy_before": np.mean([entropy(heads) for heads in old]),
        "attention_evenness_after": np.mean([entropy(heads) / np.log(heads.shape[1]) for heads in new]),
        "first_token_attention_after": np.mean([heads[:, 0] for heads in new]),
        "attention_shift": np.mean([np.abs(a - b).sum(1) / 2 for a, b in zip(old, new, strict=True)]),
        "knowledge_entropy_after": entropy(neurons / neurons.sum()),
    }
    result = inspect(before, after, config={"micro_batch_tokens": 64})
    assert {name: result.layers[0][name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert result.summary.keys() == FIGURES.keys()
    entropies = [layer["knowledge_entropy_after"] for layer in result.layers]
    assert result.summary["knowledge_entropy"] == pytest.approx(sum(entropies))


def test_cka_ignores_rotation_and_is_not_inflated_by_width():
    draws = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 600, 300, generator=draws)
    rotation = torch.linalg.qr(y[:300]).Q
    assert cka(x, 3 * x @ rotation + 100) == pytest.approx(1)
    assert abs(cka(x, y)) < 0.02  # the plain estimator gives about 0.6 on these minibatches
    assert cka(x[:3], y[:3]) is None
    assert cka(x, torch.ones_like(x)) is None


def test_long_rows_are_sampled_and_micro_batches_change_nothing():
    before = tiny.model(initializer_range=0.2)
    texts = [" ".join(tiny.invoices(12, seed)) for seed in range(12)]
    small, large = (
        inspect(before, moved(before), texts, probe_tokens=4000, config={"micro_batch_tokens": tokens})
        for tokens in (1, 1000)
    )
    assert small.tokens > 2048
    assert small.layers[1] == pytest.approx(large.layers[1], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("replays", [True, False])
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_reverts_match_models_put_together_by_hand(family, replays, monkeypatch):
    verdicts, prove = [], layers._replay_is_exact
    monkeypatch.setattr(layers, "_replay_is_exact", lambda *given: verdicts.append(prove(*given)) or replays)
    before = tiny.model(family, initializer_range=0.2)
    after = moved(before, 0.1)

    def rise(reverted):
        mixed = copy.deepcopy(after)
        mixed.load_state_dict({k: v for k, v in before.state_dict().items() if reverted(k)}, strict=False)
        return loss(mixed) - loss(after)

    blocks = PARTS[family][0]
    result = inspect(before, after, config={"micro_batch_tokens": 64})
    got = [part["revert_loss"] for part in (*result.layers, result.outside)]
    inside = [rise(lambda name, layer=layer: f".{blocks}.{layer}." in name) for layer in range(2)]
    assert got == pytest.approx([*inside, rise(lambda name: f".{blocks}." not in name)], abs=1e-5)
    assert (result.loss_before, result.loss_after) == pytest.approx((loss(before), loss(after)), abs=1e-5)
    assert verdicts == [True]


def test_an_update_in_one_layer_is_found_there(base):
    after = AutoModelForCausalLM.from_pretrained(base)
    before = moved(after, 0.2, only="layers.1.mlp")
    result = inspect(before, after, tiny.sentences(10, seed=5))
    first, second = result.layers
    assert second["revert_loss"] == pytest.approx(result.loss_before - result.loss_after)
    assert second["revert_loss"] > 0.05
    assert (first["revert_loss"], first["update_norm"], first["effective_rank"]) == (0, 0, None)
    assert (first["cka"], first["activation_shift"], second["attention_shift"]) == (pytest.approx(1), 0, 0)
    assert result.outside == {"revert_loss": 0, "update_norm": 0}
    assert (result.summary["storage_spread"], result.summary["update_spread"]) == (0.5, 0.5)


def test_a_planted_update_has_its_worked_ranks_and_rounding_is_noted():
    before = tiny.model()
    after = copy.deepcopy(before)
    weight = after.model.layers[1].mlp.up_proj.weight.data
    size = float(weight.norm())
    left, right = (torch.linalg.qr(torch.randn(side, 3)).Q for side in weight.shape)
    weight += left * torch.tensor([0.02, 0.01, 0.01]) @ right.T
    result = inspect(before, after)
    (found,) = result.matrices
    assert (found.layer, found.name, found.full_rank, result.notes) == (1, "mlp.up_proj", 32, [])
    # Shares of 1/2, 1/4 and 1/4 have an entropy of 1.5 ln 2.
    assert (found.effective_rank, found.stable_rank) == pytest.approx((2**1.5, 1.5), rel=1e-3)
    assert found.update_norm == pytest.approx(0.01 * math.sqrt(6) / size, rel=1e-4)
    assert result.summary["effective_rank"] == found.effective_rank

    rounded = inspect(before.bfloat16(), after.bfloat16())
    assert rounded.summary["effective_rank"] > 3.5
    assert "rounded to bfloat16" in rounded.notes[0]


@pytest.mark.parametrize("shape", [(64, 32), (32, 64), (32, 32)])
def test_intruders_match_a_full_svd(shape):
    draws = np.random.default_rng(0)
    old = draws.normal(size=shape)
    new = old + 0.6 * draws.normal(size=shape)
    top, known = np.linalg.svd(new)[0][:, :10], np.linalg.svd(old, full_matrices=False)[0]
    expected = int((np.abs(top.T @ known).max(1) < 0.5).sum())
    assert 0 < expected < 10
    assert intruders(torch.tensor(old), torch.tensor(new)) == expected


def test_a_planted_intruder_is_found_on_the_output_side_of_a_conv1d():
    before = tiny.model("gpt2")
    after = copy.deepcopy(before)
    weight = after.transformer.h[0].mlp.c_fc.weight.data  # [inputs, outputs]
    inputs, _, outputs = torch.linalg.svd(weight)
    # A known input direction, sent to an output direction that the matrix never used.
    weight += 5 * torch.outer(inputs[:, -1], outputs[-1])
    result = inspect(before, after)
    assert [layer["intruders"] for layer in result.layers] == [1, 0]
    assert result.summary["intruders"] == 1


def test_an_adapter_is_merged_and_loaded_models_are_left_alone(tmp_path, base):
    before = AutoModelForCausalLM.from_pretrained(base).train()
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    after = get_peft_model(copy.deepcopy(before), config)
    after.save_pretrained(tmp_path)
    states = [copy.deepcopy(model.state_dict()) for model in (before, after)]
    result = inspect(before, after)
    assert [(one.name, 1 < one.effective_rank < 2.01) for one in result.matrices] == [
        ("self_attn.q_proj", True)
    ] * 2
    assert inspect(base, tmp_path).summary == pytest.approx(result.summary)
    for model, state in zip((before, after), states, strict=True):
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert model.training and model.config._attn_implementation == "sdpa"
        assert not any(module._forward_hooks for module in model.modules())


def test_what_is_undefined_is_none_and_still_has_a_page(tmp_path):
    mamba = tiny.model("mamba")
    result = inspect(mamba, moved(mamba), TEXTS[-3:], out=tmp_path / "mamba")
    missing = {name for name, value in result.summary.items() if value is None} - {"storage_spread"}
    assert missing == {"attention_entropy", "attention_shift", "knowledge_entropy"}
    assert [note.split()[0] for note in result.notes] == ["Attention", "Knowledge"]

    same = inspect(tiny.model(), tiny.model(), out=tmp_path / "same").summary
    assert [same[name] for name in ("effective_rank", "storage_spread", "update_spread")] == [None] * 3
    assert "have the same weights" in (tmp_path / "same" / "report.html").read_text()


def test_models_that_cannot_be_compared_are_refused():
    llama, broken = tiny.model(), tiny.model()
    broken.model.norm.weight.data[0] = math.nan
    for other, said in [
        (tiny.model("gpt2"), "model_type is llama and gpt2"),
        (tiny.model(num_attention_heads=4), "num_attention_heads is 2 and 4"),
        (tiny.model(intermediate_size=48), r"gate_proj.weight is \[64, 32\] before and \[48, 32\] after"),
        (AutoModelForSequenceClassification.from_config(copy.deepcopy(llama.config)), "is a classifier"),
        (broken, r"not finite \(model.norm.weight"),
    ]:
        with pytest.raises(keeptune.InputError, match=said):
            inspect(llama, other)
    with pytest.raises(keeptune.InputError, match="apply to --data"):
        keeptune.inspect(llama, llama, system="Be brief.")


def test_the_command_stores_a_folder_that_report_rebuilds(cli, tmp_path, base):
    worse = tiny.save(tmp_path / "<b>[red]", moved(AutoModelForCausalLM.from_pretrained(base)))
    out, page = tmp_path / "out", tmp_path / "out" / "report.html"
    command = "inspect", base, worse, "--out", out, "--probe-tokens", 400
    code, printed, _ = cli(*command, "--json")
    result = json.loads(printed)
    assert (code, result) == (0, json.loads((out / "result.json").read_text()))
    assert (result["format"], result["data"]) == (1, None)
    assert "about general text" in result["notes"][0]
    html = page.read_text()
    assert html.count("<svg") == 12 and "&lt;b&gt;[red]" in html and str(tmp_path) not in html

    page.unlink()
    code, printed, _ = cli("report", out, "--no-text")
    assert code == 0 and f"{result['layers'][1]['revert_loss']:+.4f}" in printed
    assert page.read_text().count("<svg") == 12 and str(tmp_path) not in page.read_text()

    for arguments, said in [
        ((*command, "--max-length", 16), "max_length was not set, now 16"),
        (("check", base, out), "holds an inspection, not a run"),
        (("inspect", base, worse, "--probe-tokens", 0), "--probe-tokens cannot be 0"),
    ]:
        code, _, errors = cli(*arguments)
        assert code == 2 and said in errors


@pytest.mark.parametrize(
    ("command", "noun"), [("sweep", "sweep"), ("inspect", "inspection"), ("study", "study")]
)
def test_a_folder_of_another_kind_is_not_taken_for_a_run(tmp_path, command, noun):
    manifest = Manifest(command=command, requested={}, settings={}, inputs={}, versions={})
    (tmp_path / "run.json").write_text(manifest.model_dump_json())
    with pytest.raises(keeptune.InputError, match=f"holds an? {noun}, not"):
        keeptune.inspect(tmp_path, tmp_path)
    with pytest.raises(keeptune.InputError, match=f" {noun}"):
        keeptune.report(tmp_path)
