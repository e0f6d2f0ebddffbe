"""The memory plan against the peaks of real runs, and what `tune` does with it."""

from dataclasses import replace

import pytest
import tiny
import torch
from peak import peak_bytes
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import keeptune
from keeptune.models.placement import Placement, choose_placement, unsharded_placement
from keeptune.models.source import ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.setup.memory import GIB, Footprint

CPU, GPU = Placement(torch.device("cpu"), "fp32"), Placement(torch.device("cuda"), "bf16")
SMALL = {"vocab_size": 4096, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": None}
KINDS = {
    "dense": ("llama", {}),
    "experts": ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}),
    "capped": ("gemma2", {}),
}
QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
}


def shell(family, **settings):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))


def planned_and_peak(folder, kind, method, lora, precision, checkpointing, rows=None, **more):
    family, settings = KINDS[kind]
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SMALL | settings))
    # Weights that need no conversion would be mapped from their file, and not be counted.
    base = tiny.save(folder / "base", network.half())
    rows = rows or [{"text": " ".join(tiny.invoices(60, seed))} for seed in range(4)]
    config = {"device": "cpu", "precision": precision, "gradient_checkpointing": checkpointing}
    config |= {"micro_batch_tokens": 256} | (tiny.SMALL_ANCHOR if method == "anchor" else {})
    options = {"method": method, "lora": lora, "steps": 2, "batch_size": 8, "max_length": 64, "lr": 1e-3}
    options |= {"probe_tokens": 0, "config": config} | more
    planned = keeptune.dry_run(base, rows, **options).needed * GIB
    return planned, peak_bytes(lambda: keeptune.tune(base, rows, folder / "run", **options))


@pytest.mark.slow
@pytest.mark.usefixtures("no_charts")
@pytest.mark.parametrize(
    ("kind", "method", "lora", "precision", "checkpointing"),
    [
        ("dense", "anchor", 0, "fp32", False),
        ("dense", "plain", 8, "fp32", True),
        ("experts", "plain", 0, "fp32", False),
        ("experts", "plain", 8, "fp32", True),
        ("capped", "anchor", 0, "fp32", False),
        ("capped", "plain", 8, "bf16", False),
    ],
)
def test_the_plan_is_within_15_percent_of_a_runs_peak(tmp_path, kind, method, lora, precision, checkpointing):
    planned, peak = planned_and_peak(tmp_path, kind, method, lora, precision, checkpointing)
    print(f"planned over peak: {planned / peak:.2f}")
    assert planned == pytest.approx(peak, rel=0.15)


@pytest.mark.slow
@pytest.mark.usefixtures("no_charts")
def test_so_it_is_for_dpo_and_for_lora_on_named_layers(tmp_path):
    pairs = [{"prompt": chr(65 + row), "chosen": "~" * 61, "rejected": "^" * 61} for row in range(16)]
    for planned, peak in (
        planned_and_peak(tmp_path / "dpo", "dense", "anchor", 0, "fp32", False, pairs),
        planned_and_peak(
            tmp_path / "named", "experts", "plain", 8, "fp32", False, lora_target_modules="q_proj"
        ),
    ):
        print(f"planned over peak: {planned / peak:.2f}")
        assert planned == pytest.approx(peak, rel=0.15)


def test_the_trained_weights_are_those_that_peft_makes():
    network = tiny.model()
    need = Footprint(ModelSource(network).shell, CPU)
    assert need.trained == network.num_parameters()
    adapted = get_peft_model(network, LoraConfig(r=8, target_modules="all-linear"))
    assert replace(need, lora=8).trained == adapted.get_nb_trainable_parameters()[0]


def test_experts_take_lora_and_no_four_bit_rounding():
    """Qwen3-30B-A3B, with 2 of its 48 blocks."""
    network = shell("qwen3_moe", num_hidden_layers=2, head_dim=128)
    experts = 2 * 128 * 3 * 2048 * 768
    need = Footprint(network, GPU, lora=16, four_bit=True)
    assert need.trained > 2 * 128 * 16 * (2048 + 768)
    assert need.weights > 2 * experts


def test_the_plan_holds_the_copies_that_methods_need():
    need = Footprint(shell("llama", **SMALL), GPU, lora=8)
    adapted = sum(one.numel() for name, one in need.shell.named_parameters() if name.endswith("_proj.weight"))
    assert replace(need, merges=True).total(1) - need.total(1) == 4 * adapted
    assert replace(need, copies=2).total(1) - need.total(1) == 8 * need.trained


def test_micro_batches_shrink_first_and_activations_are_recomputed_last():
    need = Footprint(shell("llama", **SMALL), CPU)

    def chosen(tokens, may=True):
        fitted, most = need.fitted(int(1.201 * need.total(tokens)), 256, 2048, may)
        return fitted.checkpointing, most

    assert [chosen(2048), chosen(1000), chosen(256)] == [(False, 2048), (False, 512), (False, 256)]
    assert [chosen(200)[0], chosen(200, may=False)[0]] == [True, False]


def test_where_no_plan_has_room_to_spare_the_smallest_is_taken():
    need = Footprint(shell("qwen3", **QWEN3_8B), GPU, lora=16)
    fitted, tokens = need.fitted(20 * GIB, 2048, 2048, may_checkpoint=True)
    assert (fitted.checkpointing, tokens) == (True, 2048)
    assert not fitted.fits(tokens, 20 * GIB) and fitted.total(tokens) < 20 * GIB < need.total(tokens)


def test_a_gpu_with_room_takes_large_passes_unless_attention_would_be_quadratic_in_them():
    def tokens(family, **settings):
        return Footprint(shell(family, **SMALL | settings), GPU).fitted(80 * GIB, 1024, 2048, True)[1]

    assert [tokens("llama"), tokens("gpt_oss"), tokens("mistral", sliding_window=512)] == [8192, 2048, 2048]


def test_what_torch_has_cached_is_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (100, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 700)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 200)
    assert GPU.free_bytes() == 600


def test_a_job_with_no_fsdp_says_so_when_the_launcher_asks_for_it(monkeypatch, capsys):
    unsharded_placement("cpu", None)
    assert not capsys.readouterr().err
    monkeypatch.setattr("keeptune.models.placement.launcher_wants_fsdp", lambda: True)
    assert not unsharded_placement("cpu", None).fsdp
    assert "Only tune, sweep and study use FSDP" in capsys.readouterr().err


@pytest.mark.usefixtures("no_charts")
def test_a_run_that_is_short_of_memory_adapts_and_gives_the_same_model(
    tmp_path, monkeypatch, capsys, base, new_file
):
    options = tiny.QUICK | {"lora": 0, "probe_tokens": 0, "method": "plain", "max_length": 64}
    keeptune.tune(base, new_file, tmp_path / "roomy", **options)
    need = Footprint(ModelSource(base).shell, choose_placement())
    monkeypatch.setattr(Placement, "free_bytes", lambda _: int(1.2 * need.total(63)))
    keeptune.tune(base, new_file, tmp_path / "tight", **options)
    settings = RunFolder(tmp_path / "tight").manifest().settings
    assert (settings["micro_batch_tokens"], settings["gradient_checkpointing"]) == (64, True)
    assert "with activations recomputed" in capsys.readouterr().err
    assert tiny.same_weights(tmp_path / "roomy", tmp_path / "tight", tolerance=1e-4)


@pytest.mark.usefixtures("no_charts")
def test_the_plan_is_corrected_where_lora_turns_out_to_train_the_head(tmp_path, monkeypatch, new_file):
    network = tiny.model(vocab_size=4096)
    network.get_input_embeddings().weight.data[0] = 0  # the end token was never learned
    base = tiny.save(tmp_path / "base", network)
    need = Footprint(ModelSource(base).shell, choose_placement(), lora=4)
    monkeypatch.setattr(Placement, "free_bytes", lambda _: int(1.21 * replace(need, prefix=8).total(512)))
    options = tiny.QUICK | {"lora": 4, "probe_tokens": 0, "method": "plain", "steps": 1}
    assert keeptune.dry_run(base, new_file, **options).micro_batch_tokens == 512
    keeptune.tune(base, new_file, tmp_path / "run", **options)
    assert RunFolder(tmp_path / "run").manifest().settings["micro_batch_tokens"] < 512
