"""`check` on models that one device does not hold: in four bits, or spread over several."""

import weakref
from dataclasses import replace

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from pretend_gpu import pretend_gpu
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import keeptune
from keeptune.models.placement import Placement
from keeptune.models.source import ModelSource

TEXTS = tiny.sentences(12, seed=1)
SMALL = {"eval_keep": {"old": [{"text": text} for text in TEXTS]}, "probe_tokens": 400, "max_length": 64}
WIDE = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.2}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    base = tiny.save(folder / "base", tiny.model(**WIDE))
    tiny.save(folder / "whole", tiny.model(seed=1, **WIDE))
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder / "adapter")
    return folder


def in_four_bits(folder):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    # In evaluation mode, some CPUs would take another kernel, which computes in bf16.
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu").train()


@pytest.mark.parametrize("tuned", ["whole", "adapter"])
def test_four_bits_give_the_losses_of_bitsandbytes_one_model_at_a_time(monkeypatch, models, tuned):
    loaded, load = [], ModelSource.load

    def alone(*arguments):
        assert not any(earlier() for earlier in loaded)
        loaded.append(weakref.ref(model := load(*arguments)))
        return model

    monkeypatch.setattr(ModelSource, "load", alone)
    result = keeptune.check(models / "base", models / tuned, four_bit=True, **SMALL)
    base, other = (
        in_four_bits(models / "base"),
        in_four_bits(models / ("base" if tuned == "adapter" else tuned)),
    )
    other = PeftModel.from_pretrained(other, models / tuned).train() if tuned == "adapter" else other
    expected = [tiny.plain_loss(one, tiny.tokenizer(), TEXTS) for one in (base, other)]
    probe = result.probes["old"]
    assert len(loaded) == 2 and [probe.loss_before, probe.loss_after] == pytest.approx(expected, abs=1e-3)
    assert any("rounded to 4 bits" in one for one in result.warnings) == (tuned == "whole")


def test_four_bits_cannot_be_stressed(models, new_file):
    with pytest.raises(keeptune.InputError, match="which --4bit cannot"):
        keeptune.check(models / "base", models / "whole", four_bit=True, stress=new_file, eval_learn=new_file)


@pytest.mark.parametrize(
    ("gpus", "size", "spread"),
    [(2, 800, ()), (2, 1200, (850, 850)), (2, 1800, None), (1, 900, ()), (1, 1200, None)],
)
def test_a_model_is_spread_only_if_it_must_be(monkeypatch, gpus, size, spread):
    monkeypatch.setattr("keeptune.models.placement._free_on", lambda _: 1000)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    placement = Placement(torch.device("cuda"), "bf16").holding(size)
    assert (placement and placement.spread) == spread


def test_a_model_that_no_gpus_hold_is_refused_before_it_is_loaded(monkeypatch, models):
    monkeypatch.setattr(Placement, "holding", lambda *_: None)
    with pytest.raises(keeptune.InputError, match="Add --4bit"):
        keeptune.check(models / "base", models / "whole", **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("tuned", ["whole", "adapter"])
def test_a_spread_model_gives_the_same_scores_and_answers(monkeypatch, models, tuned):
    options = SMALL | {"prompts": ["the cat sees", "the cat likes a"], "config": {"answer_tokens": 4}}
    expected = keeptune.check(models / "base", models / tuned, **options)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "lm_head"], "cpu:1")
    places |= dict.fromkeys(["model.layers.1", "model.norm", "model.rotary_emb"], "cpu:2")
    seen, load = set(), ModelSource.load

    def noted(*arguments):
        model = load(*arguments)
        seen.update(str(weight.device) for weight in model.parameters())
        return model

    monkeypatch.setattr(Placement, "holding", lambda placement, _: replace(placement, spread=(1, 1)))
    monkeypatch.setattr(Placement, "loading_options", {"device_map": places})
    monkeypatch.setattr(ModelSource, "load", noted)
    with pretend_gpu():
        result = keeptune.check(models / "base", models / tuned, **options)
    assert seen == {"cpu:1", "cpu:2"} and result.answers == expected.answers
    assert result.probes["old"].change == pytest.approx(expected.probes["old"].change, abs=1e-4)
