"""K-Adapter and QLoRA, which both train beside a base that stays as it is."""

import json

import pytest
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import keeptune
from keeptune.inputs.batch import collate
from keeptune.inputs.encode import document
from keeptune.methods.k_adapter import KAdapter
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement
from keeptune.train.method import Stage

pytestmark = pytest.mark.usefixtures("no_charts")
READING = CausalLM(choose_placement("cpu"), 512)
TEXTS = tiny.invoices(12, seed=1)
OPTIONS = tiny.QUICK | {
    "steps": 10,
    "lr": 1e-2,
    "text": False,
    "eval_learn": {"new": [{"text": text} for text in TEXTS]},
}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_k_adapter_starts_as_the_model_and_is_causal_packed_padded_or_cached(family):
    model, ids = tiny.model(family), torch.arange(5, 17)[None]
    plain, fast = model(ids).logits, READING.fitted(model)  # as in a run, before the blocks are added
    KAdapter().prepare(model, Stage(1, 0, READING, None))
    assert torch.equal(model(ids).logits, plain)
    torch.nn.init.normal_(model.k_adapter.out.weight, std=0.3)
    whole = model(ids).logits
    assert (whole - plain).abs().max() > 0.1
    assert torch.allclose(model(ids[:, :5]).logits, whole[:, :5], atol=1e-5)
    rows = collate(
        [document([*range(5, 35), *end]) for end in ([7], [8, 9])] + [document(list(range(40, 99)))]
    )
    assert fast.in_blocks
    torch.testing.assert_close(fast.logits(model, rows), READING.logits(model, rows), rtol=0, atol=1e-4)
    padded = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 10, 11, 12]])
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    cached = model.generate(padded, attention_mask=padded > 0, pad_token_id=0, **options)
    alone = model(cached.sequences[:1, 2:-1]).logits[0, 2:]
    assert torch.allclose(torch.stack(cached.logits)[:, 0], alone, atol=1e-4)


def test_k_adapter_saves_reloads_and_stacks(tmp_path, base, new_file, scorer):
    stack = ["recadam", "train-attention", "k-adapter"]
    result = keeptune.tune(base, new_file, tmp_path, method=stack, scorer=scorer, **OPTIONS)
    probe = result.probes["new"]
    assert probe.loss_after < probe.loss_before - 0.5
    assert tiny.plain_loss(*keeptune.load(tmp_path), TEXTS) == pytest.approx(probe.loss_after, abs=1e-4)
    before, after = (load_file(one / "model.safetensors") for one in (base, tmp_path / "model" / "backbone"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert "keeptune.load" in (tmp_path / "model" / "README.md").read_text(encoding="utf-8")
    with pytest.raises((OSError, ValueError)):
        AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    sizes = tmp_path / "model" / "k_adapter.json"
    sizes.write_text(json.dumps(json.loads(sizes.read_text()) | {"format": 99}))
    with pytest.raises(keeptune.InputError, match="Upgrade"):
        keeptune.load(tmp_path)


def test_qlora_trains_an_adapter_on_the_four_bit_base(tmp_path_factory, tmp_path, new_file):
    wide = tiny.pretrain(tiny.model(hidden_size=64), tiny.sentences(400), steps=25)
    base = tiny.save(tmp_path_factory.mktemp("wide"), wide)
    result = keeptune.tune(base, new_file, tmp_path, four_bit=True, config=tiny.SMALL_ANCHOR, **OPTIONS)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    quantised = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    for layer in quantised.modules():
        layer.support_avx512bf16_for_cpu = False
    probe, whole = result.probes["new"], AutoModelForCausalLM.from_pretrained(base)
    assert probe.loss_before == pytest.approx(tiny.plain_loss(quantised, tiny.tokenizer(), TEXTS), abs=1e-4)
    assert probe.loss_before != pytest.approx(tiny.plain_loss(whole, tiny.tokenizer(), TEXTS), abs=1e-3)
    tuned = PeftModel.from_pretrained(quantised, tmp_path / "model")
    assert probe.loss_after == pytest.approx(tiny.plain_loss(tuned, tiny.tokenizer(), TEXTS), abs=1e-4)
    assert probe.loss_after < probe.loss_before - 0.3
    assert (result.export.form, result.training.precision) == ("adapter", "fp32, on a 4-bit base")
    with pytest.raises(keeptune.InputError, match="--4bit"):
        keeptune.tune(base, new_file, tmp_path / "other", four_bit=True, method="relora")


def test_a_kernel_that_reads_the_wrong_scales_is_refused(tmp_path, base, new_file, monkeypatch):
    from bitsandbytes import functional

    def first_scale_only(packed, state):
        state.absmax = state.absmax[:1].expand_as(state.absmax).contiguous()
        return read(packed, state)

    read = functional.dequantize_4bit
    monkeypatch.setattr(functional, "dequantize_4bit", first_scale_only)
    with pytest.raises(keeptune.InputError, match="garbles layers of width 32"):
        keeptune.tune(base, new_file, tmp_path, four_bit=True, **OPTIONS)
