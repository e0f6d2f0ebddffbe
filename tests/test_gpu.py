"""They run only where there is a GPU, on models built from a config."""

import pytest
import tiny
import torch
from safetensors.torch import load_file

import keeptune
from keeptune.models.placement import choose_placement
from keeptune.setup.memory import Footprint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
RUN = tiny.QUICK | {"steps": 20, "method": "plain", "lora": 0}


def learned(base, data, out, options=None, **config):
    return keeptune.tune(base, data, out, config=config, **RUN | (options or {})).probes["held-out"].change


def test_fp32_gives_the_cpus_result(tmp_path, base, new_file):
    expected = learned(base, new_file, tmp_path / "cpu", device="cpu")
    assert learned(base, new_file, tmp_path / "gpu", precision="fp32") == pytest.approx(expected, rel=0.01)


def test_bf16_learns_as_fp32_does_and_keeps_an_update_that_bf16_would_lose(tmp_path, base, new_file):
    if choose_placement().precision != "bf16":
        pytest.skip("this GPU has no bf16")
    assert learned(base, new_file, tmp_path / "bf16") == pytest.approx(
        learned(base, new_file, tmp_path / "fp32", precision="fp32"), rel=0.05
    )
    learned(base, new_file, tmp_path / "slow", {"lr": 1e-5})
    start = load_file(base / "model.safetensors")["model.norm.weight"]
    assert 0 < (tiny.weights(tmp_path / "slow")["model.norm.weight"] - start).abs().max() < 1e-3


def test_recomputing_activations_changes_nothing(tmp_path, base, new_file):
    options = {"method": "anchor"}
    both = [
        learned(base, new_file, tmp_path / str(on), options, gradient_checkpointing=on)
        for on in (False, True)
    ]
    assert both[0] == pytest.approx(both[1], rel=0.01)


def test_micro_batches_change_nothing(tmp_path, base, new_file):
    automatic = learned(base, new_file, tmp_path / "automatic", precision="fp32")
    small = learned(base, new_file, tmp_path / "small", precision="fp32", micro_batch_tokens=32)
    assert automatic == pytest.approx(small, rel=0.01)


def test_a_four_bit_base_learns(tmp_path, new_file):
    base = tiny.save(tmp_path / "base", tiny.model(hidden_size=64, intermediate_size=128))
    assert learned(base, new_file, tmp_path / "run", {"lora": 8, "four_bit": True, "method": "anchor"}) < 0


def test_the_estimate_is_near_the_peak(tmp_path):
    network = tiny.model(
        hidden_size=1024, intermediate_size=3072, num_hidden_layers=8, num_attention_heads=16
    )
    base, rows = (
        tiny.save(tmp_path / "base", network),
        [{"text": " ".join(tiny.invoices(400, seed))} for seed in range(4)],
    )
    torch.cuda.reset_peak_memory_stats()
    keeptune.tune(
        base,
        rows,
        tmp_path / "run",
        **RUN | {"steps": 3, "batch_size": 8, "max_length": 256, "probe_tokens": 0},
    )
    need = Footprint(network.num_parameters(), network.config, choose_placement().precision)
    assert torch.cuda.max_memory_allocated() == pytest.approx(need.total(2048), rel=0.3)
