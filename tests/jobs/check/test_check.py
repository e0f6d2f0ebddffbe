"""`check` on models and adapters made without keeptune."""

import json

import pytest
import tiny
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BertConfig

import keeptune
from keeptune import InputError
from keeptune.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_charts")
SMALL = {"probe_tokens": 300}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def kinds(result):
    return [fault.kind for fault in result.faults]


def adapted(base, config, trained=True):
    model = get_peft_model(load(base), config).eval()
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad and trained:
            weight.data += 0.05 * torch.randn_like(weight)
    return model


def test_a_base_against_itself_gives_zero(base, old_file):
    result = keeptune.check(base, base, eval_keep=old_file, budget="0%", strict=True)
    assert all(probe.change == 0 and probe.change_interval == (0, 0) for probe in result.probes.values())
    assert result.budget.passed
    assert kinds(result) == ["unchanged"]


@pytest.mark.usefixtures("small_builtin")
def test_check_agrees_with_the_run_that_it_checks(tmp_path, base, forgetful, old_file):
    result = keeptune.check(base, forgetful, eval_keep=old_file, out=tmp_path)
    expected = RunFolder(forgetful).result().probes["old"]
    assert result.probes["old"].change_interval == pytest.approx(expected.change_interval, abs=1e-5)
    assert (result.faults, result.verdict.retention, result.verdict.learning) == ([], "forgot", "unmeasured")
    assert RunFolder(tmp_path).result() == result


def test_only_what_the_base_knew_counts_as_forgotten(tmp_path, new_file):
    colours = ["amber", "green", "blue", "red"]
    facts = [
        {"context": f"code of {key}{n}:", "continuation": colours[n % 4]} for key in "vw" for n in range(10)
    ]
    known = [f"{fact['context']} {fact['continuation']}" for fact in facts[:10]]
    facts[10:] = [fact | {"continuation": "violet"} for fact in facts[10:]]
    base = tiny.save(tmp_path / "base", tiny.pretrain(tiny.model(), known * 2, steps=250))
    tuned = tiny.save(tmp_path / "tuned", tiny.pretrain(load(base), tiny.invoices(50), steps=40))
    result = keeptune.check(base, tuned, eval_keep={"facts": facts}, out=tmp_path / "out", probe_tokens=600)
    items = [item for item in RunFolder(tmp_path / "out").run_data().items if item.probe == "facts"]
    assert {item.line for item in items if item.right_before and not item.right_after} == set(range(1, 11))
    assert result.probes["facts"].accuracy.flips.right_to_wrong == 10
    assert "code of v3:" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(task_type="CAUSAL_LM"),
        LoraConfig(task_type="CAUSAL_LM", use_dora=True),
        LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"]),
        LoraConfig(task_type="CAUSAL_LM", modules_to_save=["embed_tokens"]),
        IA3Config(task_type="CAUSAL_LM"),
    ],
    ids=["lora", "dora", "tied head", "saved embedding", "ia3"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("small_builtin")
def test_an_adapter_scores_as_under_plain_peft_and_can_be_tuned_further(
    tmp_path, base, old_file, new_file, config
):
    model = adapted(base, config)
    model.save_pretrained(tmp_path / "adapter")
    expected = tiny.plain_loss(model, tiny.tokenizer(), tiny.sentences(30, seed=1))
    for tuned in tmp_path / "adapter", model:
        result = keeptune.check(base, tuned, eval_keep=old_file, probe_tokens=2000)
        assert result.probes["old"].loss_after == pytest.approx(expected, abs=1e-4)
        assert result.faults == []
    # The learning rate is too low to move it, so the saved model shows what training started from.
    options = tiny.QUICK | {"steps": 1, "lr": 1e-9, "probe_tokens": 0, "method": "plain"}
    keeptune.tune(tmp_path / "adapter", new_file, tmp_path / "run", **options)
    saved = tiny.plain_loss(load(tmp_path / "run" / "model"), tiny.tokenizer(), tiny.sentences(30, seed=1))
    assert saved == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_prompt_adapter_is_scored_on_the_rows_own_tokens(tmp_path, base):
    model = adapted(base, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    model.save_pretrained(tmp_path)
    ids = torch.tensor(tiny.tokenizer()("the cat sees a basket")["input_ids"])
    expected = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, 3:-1], ids[1:]).item()
    result = keeptune.check(base, tmp_path, eval_keep=[{"text": "the cat sees a basket"}], **SMALL)
    assert result.probes["keep"].loss_after == pytest.approx(expected, abs=1e-4)


def test_an_adapter_whose_keys_do_not_match_fails_and_names_them(tmp_path, base):
    adapted(base, LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({f"wrapped.{key}": value.clone() for key, value in load_file(file).items()}, file)
    with pytest.raises(InputError, match=r"did not load.*wrapped\.base_model"):
        keeptune.check(base, tmp_path)


def test_an_untrained_adapter_is_not_called_perfect_retention(tmp_path, base):
    adapted(base, LoraConfig(task_type="CAUSAL_LM"), trained=False).save_pretrained(tmp_path)
    result = keeptune.check(base, tmp_path, budget="2%", **SMALL)
    assert "adapter" in kinds(result)
    assert result.verdict.retention == "inconclusive"
    assert not result.budget.passed


def test_an_adapter_on_another_base_is_flagged(tmp_path, base, chat):
    adapted(base, LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    assert kinds(keeptune.check(chat, tmp_path, config={"behaviour": False}, **SMALL)) == ["adapter"]


def test_missing_weights_are_not_filled_in_at_random(tmp_path, base):
    file = tiny.save(tmp_path, load(base)) / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items() if "1.mlp" not in key}, file)
    with pytest.raises(InputError, match=r"3 weights are missing.*layers\.1\.mlp"):
        keeptune.check(base, tmp_path)


def test_another_vocabulary_is_refused(tmp_path, base):
    tiny.save(tmp_path, load(base), tiny.tokenizer(words="quite other words"))
    with pytest.raises(InputError, match=r"another tokenizer.*not forgetting"):
        keeptune.check(base, tmp_path)


@pytest.mark.usefixtures("small_builtin")
def test_another_precision_is_flagged_with_what_rounding_alone_does(tmp_path, base, old_file):
    result = keeptune.check(
        base, tiny.save(tmp_path, load(base).bfloat16()), eval_keep=old_file, probe_tokens=1000
    )
    assert kinds(result) == ["precision"]
    assert f"{result.probes['old'].change:+.4f}" in result.faults[0].message


def test_probe_names_come_from_the_files(tmp_path, base, old_file):
    files = []
    for folder in "news", "books":
        (tmp_path / folder).mkdir()
        files.append(tiny.write_rows(tmp_path / folder / "test.v2.jsonl", tiny.sentences(3)))
    result = keeptune.check(base, base, eval_keep=[*files, old_file], eval_learn=f"mine={old_file}", **SMALL)
    assert [name for name in result.probes if "builtin" not in name] == [
        "mine",
        "news/test",
        "books/test",
        "old",
    ]
    with pytest.raises(InputError, match="NAME=FILE"):
        keeptune.check(base, base, eval_keep=[old_file, old_file])


def test_a_model_that_writes_no_text_is_refused(tmp_path, base):
    BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not a causal language model"):
        keeptune.check(base, tmp_path)


class _Trap:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("form", ["model", "index", "adapter"])
def test_no_pickle_is_loaded(tmp_path, monkeypatch, base, form):
    folder = tmp_path / "model"
    if form == "adapter":
        adapted(base, LoraConfig(task_type="CAUSAL_LM")).save_pretrained(folder)
    else:
        tiny.save(folder, load(base))
    next(folder.glob("*.safetensors")).unlink()
    torch.save(
        _Trap(tmp_path / "ran"), folder / ("adapter_model.bin" if form == "adapter" else "pytorch_model.bin")
    )
    if form == "index":
        index = {"metadata": {}, "weight_map": {"lm_head.weight": "pytorch_model.bin"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was opened"))
    with pytest.raises(InputError, match="never loads pickles"):
        keeptune.check(base, folder)
    assert not (tmp_path / "ran").exists()


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch, base):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = tiny.save(tmp_path / "custom", load(base))
    (folder / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(InputError, match="--trust-remote-code"):
        keeptune.check(base, folder)
    assert not (tmp_path / "ran").exists()
    assert keeptune.check(base, folder, trust_remote_code=True, **SMALL).builtin.change == 0
    assert (tmp_path / "ran").exists()
