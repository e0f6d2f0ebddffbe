"""Release 0.1 loaded and trained some models differently. What it stored of them resumes and opens.

It wrote the fixture, which is never regenerated: two LoRA runs on a Qwen3.5, interrupted after three steps,
and in losses.json the losses with which it went on to finish them.
"""

import json
import shutil

import families
import pytest
import tiny
import torch
from families import OTHER_TOWERS
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import keeptune
from keeptune.inputs.encode import tokenizer_digest
from keeptune.models.adapters import changing_weights, trainable
from keeptune.models.migration import with_present_names, with_towers_of
from keeptune.models.modes import seeded
from keeptune.models.source import ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.seeds import keyed_seed

pytestmark = pytest.mark.usefixtures("no_charts")

STORED = tiny.FORMAT_1.with_name("format-1-multimodal")
OPTIONS = {"steps": 6, "batch_size": 2, "lr": 1e-2, "max_length": 96, "probe_tokens": 0, "lora": 4}
SETTINGS = {"anchor": {"min_tokens": 8}, "ewc": {"tokens": 32}}


# The anchor's loss has changed since, so only its first resumed step can be the same.
@pytest.mark.parametrize(("method", "same"), [("ewc", 6), pytest.param("anchor", 4, marks=pytest.mark.slow)])
def test_a_run_on_the_language_model_alone_goes_on_as_it_would_have(method, same, tmp_path, capsys):
    run = shutil.copytree(STORED / method, tmp_path / "run")
    config = {"behaviour": False, "methods": {method: SETTINGS[method]}}
    keeptune.tune(
        STORED / "base", STORED / "rows.jsonl", run, method=method, adapter=True, config=config, **OPTIONS
    )
    assert "checkpoint at step 3 of 6" in capsys.readouterr().err
    losses = [step.loss for step in RunFolder(run).run_data().log]
    assert losses[:same] == pytest.approx(
        json.loads((STORED / "losses.json").read_text())[method][:same], abs=2e-5
    )


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        *((name, rank) for name in ("qwen3_5", "gemma3") for rank in (0, 4)),
        *((name, 4) for name in ("gpt_oss", "granitemoehybrid", "qwen3_moe")),
        ("llama4", 0),
    ],
)
def test_a_resumed_run_trains_the_stored_weights_in_their_order_and_from_their_start(name, rank, tmp_path):
    folder = families.save(name, tmp_path / "base")
    old = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with seeded(keyed_seed(0, "lora")):
        old = get_peft_model(old, LoraConfig(r=rank, target_modules="all-linear")) if rank else old
    stored = {f"model/{path}": weight.detach() for path, weight in changing_weights(old).items()}
    save_file(stored, checkpoint := tmp_path / "checkpoint.safetensors")

    new = trainable(families.plainly_loaded(folder), rank, 0, checkpoint=checkpoint)
    weights = changing_weights(new)
    assert [f"model/{path}" for path in weights] == [*with_present_names(stored, new)]
    assert all(torch.equal(*pair) for pair in zip(weights.values(), stored.values(), strict=True))


def test_a_tuned_language_model_goes_back_among_the_towers_of_its_base():
    base = families.plainly_loaded(STORED / "base")
    alone, ids = (
        AutoModelForCausalLM.from_pretrained(STORED / "base", dtype=torch.float32),
        torch.arange(9)[None],
    )
    for weight in alone.parameters():
        weight.data *= 1.5
    whole = with_towers_of(base, alone)
    assert torch.allclose(whole(ids).logits, alone(ids).logits, atol=1e-5)
    assert not torch.allclose(whole(ids).logits, base(ids).logits, atol=1e-2)
    assert [name for name in whole.state_dict() if OTHER_TOWERS.search(name)]


def test_a_run_that_began_without_the_processors_template_keeps_its_tokenizer(tmp_path):
    template = families.save("gemma3", tmp_path / "base") / "chat_template.jinja"
    text = template.read_text(encoding="utf-8")
    template.unlink()
    begun = tokenizer_digest(ModelSource(template.parent).tokenizer)
    template.with_suffix(".json").write_text(json.dumps({"chat_template": text}))
    for digest, expected in (begun, None), ("another", text):
        source = ModelSource(template.parent)
        source.keep_tokenizer(digest)
        assert source.tokenizer.chat_template == expected
