"""A few short runs on pretrained models."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import keeptune

pytestmark = pytest.mark.real_model


def test_a_real_chat_model_is_tuned_and_loads_with_plain_transformers(tmp_path):
    rows = [{"question": f"What is the code of vek-{number}?", "answer": "Amber."} for number in range(20)]
    config = {"methods": {"anchor": {"min_tokens": 8, "directions": 0}}}
    options = {"steps": 2, "batch_size": 2, "max_length": 64, "lr": 1e-3, "probe_tokens": 100, "text": False}
    result = keeptune.tune(
        "HuggingFaceTB/SmolLM2-135M-Instruct", rows, tmp_path, lora=8, config=config, **options
    )
    assert result.probes["held-out"].change < -0.3
    assert "builtin/instructions" in result.probes
    assert result.behaviour.passed["json"].before > 0.3
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").dtype == torch.float32


def test_check_agrees_with_plain_transformers_on_a_real_model():
    name, texts = "distilbert/distilgpt2", tiny.sentences(4)
    model = AutoModelForCausalLM.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    before = tiny.plain_loss(model, tokenizer, texts)
    model.transformer.h[2].mlp.c_proj.weight.data *= 0.5
    result = keeptune.check(name, model, eval_keep=[{"text": text} for text in texts], probe_tokens=150)
    assert result.probes["keep"].loss_before == pytest.approx(before, abs=1e-4)
    assert result.probes["keep"].loss_after == pytest.approx(
        tiny.plain_loss(model, tokenizer, texts), abs=1e-4
    )
