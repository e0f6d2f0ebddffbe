"""Checkpoints that are stored quantised: trained properly, or refused before a run begins."""

import json

import families
import pytest
import tiny
import torch
from families import ROWS
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

import keeptune
from keeptune.models.placement import choose_placement
from keeptune.models.quantisation import keep_trainable
from keeptune.models.source import ModelSource

pytestmark = pytest.mark.usefixtures("no_charts")

TRAINING = {"method": "plain", "steps": 2, "batch_size": 2, "lr": 1e-3, "probe_tokens": 0}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rewrite(folder, tensors, **settings):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def in_mxfp4(folder):
    """Two 4-bit numbers a byte, and a power of two for every 32. Returns the weights that they stand for."""
    meant = families.tensors(families.save("gpt_oss", folder, intermediate_size=32))
    stored = dict(meant)
    for name in (name for name in meant if name.endswith(("gate_up_proj", "down_proj"))):
        codes = torch.randint(16, stored.pop(name).mT.shape, dtype=torch.uint8)  # [experts, outputs, 32]
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2])[:, :, None]
        stored[f"{name}_scales"] = torch.full((*codes.shape[:2], 1), 127 - 6, dtype=torch.uint8)
        meant[name] = E2M1[codes.long()].mT / 64
    rewrite(folder, stored, quant_method="mxfp4", modules_to_not_convert=["lm_head"])
    return meant


def in_fp8(folder):
    meant = families.tensors(families.save("qwen3", folder))
    stored = dict(meant)
    for name in (name for name in meant if name.endswith("_proj.weight")):
        stored[name] = (meant[name] * 64).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([side // 16 for side in meant[name].shape], 1 / 64)
        meant[name] = stored[name].float() / 64
    rewrite(folder, stored, quant_method="fp8", activation_scheme="dynamic", weight_block_size=[16, 16])
    return meant


@pytest.mark.parametrize("lora", [0, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("quantise", [in_mxfp4, in_fp8])
def test_a_checkpoint_that_was_quantised_for_serving_is_expanded_and_trained(
    quantise, lora, tmp_path, monkeypatch
):
    # On a CPU, these checks would fall back to expanding the weights. On a GPU they do not.
    for quantiser in AUTO_QUANTIZER_MAPPING["mxfp4"], AUTO_QUANTIZER_MAPPING["fp8"]:
        monkeypatch.setattr(quantiser, "validate_environment", lambda *_, **__: None)
    meant = quantise(tmp_path / "base")
    keeptune.tune(tmp_path / "base", ROWS, tmp_path / "run", lora=lora, **TRAINING)
    tuned = families.tensors(tmp_path / "run" / "model")
    assert tuned.keys() == meant.keys()
    for name in (name for name in meant if name.endswith(("_proj", "_proj.weight"))):
        assert 0 < (tuned[name].float() - meant[name].float()).abs().max() < 5e-3
    assert "quantization_config" not in (tmp_path / "run" / "model" / "config.json").read_text()
    with pytest.raises(keeptune.InputError, match=r"already quantised .* Leave out --4bit"):
        keeptune.tune(tmp_path / "base", ROWS, tmp_path / "other", four_bit=True)


@pytest.fixture(scope="module")
def in_4_bits(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("wide"), tiny.model(hidden_size=64))
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    return tiny.save(tmp_path_factory.mktemp("4bit"), model)


@pytest.mark.slow
def test_a_checkpoint_in_4_bits_gets_an_adapter_without_being_asked(in_4_bits, tmp_path):
    result = keeptune.tune(in_4_bits, ROWS, tmp_path, **TRAINING)
    assert (result.export.form, result.training.lora) == ("adapter", 16)
    assert all(tensor.any() for tensor in tiny.weights(tmp_path).values())
    plain = AutoModelForCausalLM.from_pretrained(in_4_bits, device_map="cpu")
    keep_trainable(plain)
    ids, ours = torch.arange(10, 30)[None], ModelSource(tmp_path).load(choose_placement("cpu"))
    assert torch.allclose(ours(ids).logits, PeftModel.from_pretrained(plain, tmp_path / "model")(ids).logits)


@pytest.mark.slow
def test_what_4_bits_cannot_take_is_refused_before_the_run_begins(in_4_bits, tmp_path):
    loaded = AutoModelForCausalLM.from_pretrained(in_4_bits, device_map="cpu")
    for model, options in (in_4_bits, {"lora": 0}), (loaded, {"lora": 4}):
        with pytest.raises(keeptune.InputError, match=r"Give the unquantised model, or .* with --4bit"):
            keeptune.tune(model, ROWS, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_other_quantisations_are_refused_before_the_run_begins(method, tmp_path):
    base = tiny.save(tmp_path / "base", tiny.model())
    rewrite(base, families.tensors(base), quant_method=method, bits=4)
    with pytest.raises(keeptune.InputError, match=rf"quantised \({method}\).* Give the unquantised model"):
        keeptune.tune(base, ROWS, tmp_path / "run", adapter=True)
    assert not (tmp_path / "run").exists()
