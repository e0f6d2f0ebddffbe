"""Each family of the docs' table: tuned whole and with LoRA, checked, and reloaded by plain transformers."""

import re
from pathlib import Path

import families
import pytest
import tiny
import torch
from families import FAMILIES, OTHER_TOWERS, ROWS
from peft import PeftModel

import keeptune
from keeptune.models.generate import generate
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement
from keeptune.models.source import ModelSource

pytestmark = pytest.mark.usefixtures("no_charts")

QUICK = "qwen3_5", "gpt_oss"
EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
TRAINING = {"steps": 2, "batch_size": 2, "lr": 5e-2, "probe_tokens": 0}
ANCHOR = {"methods": {"anchor": {"min_tokens": 8, "prompts": 1, "trim": 0}}}
KEPT = tiny.sentences(3)


@pytest.fixture(autouse=True)
def _short_anchor(monkeypatch):
    monkeypatch.setattr("keeptune.methods.anchor._FEWEST_TO_FIT_DAMPING", 32)
    monkeypatch.setattr("keeptune.methods.anchor.answers._WHOLE_ANSWER", 16)


@pytest.fixture(scope="module", params=EVERY)
def family(request, tmp_path_factory):
    return families.save(request.param, tmp_path_factory.mktemp(request.param))


def unchanged(old, new):
    """The matrices that two state dicts have in common."""
    assert old.keys() == new.keys()
    return {name for name in old if old[name].ndim > 1 and torch.equal(old[name].float(), new[name].float())}


def not_for_text(model):
    """The matrices of the other towers, and of the language model's blocks that attend to pictures."""
    blocks = getattr(model.config.get_text_config(), "cross_attention_layers", [])
    pattern = "|".join([OTHER_TOWERS.pattern, *(rf"language_model\.layers\.{block}\." for block in blocks)])
    return {name for name, one in model.state_dict().items() if one.ndim > 1 and re.search(pattern, name)}


def test_full_tuning_moves_the_language_model_alone_and_keeps_all_else(family, tmp_path):
    keeptune.tune(family, ROWS, tmp_path, lora=0, config=ANCHOR, **TRAINING)
    tuned = tmp_path / "model"
    assert {path.name for path in family.iterdir()} <= {path.name for path in tuned.iterdir()}
    assert families.tensors(tuned).keys() == families.tensors(family).keys()
    old, new = map(families.plainly_loaded, (family, tuned))
    assert type(new) is type(old)
    assert unchanged(old.state_dict(), new.state_dict()) == not_for_text(old)


def test_lora_reaches_every_block_and_check_agrees_with_plain_peft(family, tmp_path):
    result = keeptune.tune(family, ROWS, tmp_path, method="plain", lora=4, adapter=True, **TRAINING)
    base, words = families.plainly_loaded(family), ModelSource(family).tokenizer
    before, old = (
        tiny.plain_loss(base, words, KEPT),
        {name: one.clone() for name, one in base.state_dict().items()},
    )
    tuned = PeftModel.from_pretrained(base, tmp_path / "model", strict_adapter_check="error")
    after = tiny.plain_loss(tuned, words, KEPT)
    assert abs(after - before) > 5e-5

    rows, config = [{"text": text} for text in KEPT], {"behaviour": False}
    checked = keeptune.check(family, tmp_path, eval_keep=rows, probe_tokens=120, max_length=48, config=config)
    assert [checked.probes["keep"].loss_before, checked.probes["keep"].loss_after] == pytest.approx(
        [before, after], abs=1e-5
    )
    assert not [fault for fault in checked.faults if fault.harmful]

    left = unchanged(old, tuned.merge_and_unload().state_dict())
    assert left >= not_for_text(base)
    spared = r"embed|lm_head|conv|router|gate\.weight|bias"
    missed = {name for name in left - not_for_text(base) if not re.search(spared, name)}
    assert all(re.search(r"(mamba|mixer)\.out_proj", name) for name in missed)
    assert any("LoRA does not reach" in warning for warning in result.warnings) == bool(missed)


def test_greedy_answers_are_those_of_plain_transformers(family):
    placement, plain = choose_placement("cpu"), families.plainly_loaded(family)
    model = ModelSource(family).load(placement)
    prompts, limits = [[*range(20, 26), *range(40 + row, 42 + 3 * row)] for row in range(3)], [2, 5, 5]
    answers = generate(model, CausalLM(placement, 256).fitted(model), prompts, limits)
    for prompt, limit, answer in zip(prompts, limits, answers, strict=True):
        ids = torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": limit, "eos_token_id": -1}
        assert answer == plain.generate(ids, **options)[0, len(prompt) :].tolist()


def test_the_docs_list_the_families_that_are_tested():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]+) \| `(\w+)` \|", page.split("\n## ")[1], re.M)
    assert rows[1:] == [(one.title, name) for name, one in FAMILIES.items()]
