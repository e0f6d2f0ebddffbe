import json
import shutil

import families
import mock_hub
import pytest
import tiny
import torch
from mock_hub import READER, TOKEN
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import keeptune
from keeptune import InputError, RunError
from keeptune.inputs.reader import Reader
from keeptune.jobs.tasks.network import load_encoder
from keeptune.models.source import ModelSource
from keeptune.setup.faults import adapter_faults
from keeptune.setup.run import guarded

pytestmark = pytest.mark.usefixtures("no_charts")
BRIEF = tiny.QUICK | {"steps": 1, "probe_tokens": 0, "method": "plain"}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two models of one shape. The second is sharded."""
    old, new = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("new")
    tiny.save(old, tiny.model(seed=1), tiny.tokenizer(tiny.TEMPLATE))
    tiny.model(seed=2).save_pretrained(new, max_shard_size="60KB")
    tiny.tokenizer(tiny.TEMPLATE).save_pretrained(new)
    return old, new


@pytest.fixture
def hub(tmp_path, versions):
    with mock_hub.serving(tmp_path) as hub:
        hub.old = hub.add("org/model", versions[0], "main", "v1", "refs/pr/1")
        hub.new = hub.add("org/model", versions[1])
        hub.add("org/gated", versions[0], gated=True)
        hub.add("org/private", versions[0], private=True)
        yield hub


def logits(model):
    return model(input_ids=torch.arange(8)[None]).logits


def same(model, reference):
    if not isinstance(reference, torch.nn.Module):
        reference = AutoModelForCausalLM.from_pretrained(reference)
    return torch.allclose(logits(model), logits(reference), atol=1e-6)


def peft_adapter(folder, base, revision, seed=0):
    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(seed)
    model = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")).eval()
    config = model.active_peft_config
    config.base_model_name_or_path, config.revision = "org/model", revision
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def test_a_revision_is_a_tag_a_ref_or_a_commit(hub, versions):
    for revision in "v1", "refs/pr/1", hub.old:
        assert same(keeptune.load(f"org/model@{revision}")[0], versions[0])
    assert same(keeptune.load("org/model")[0], versions[1])


def test_a_job_keeps_its_commit_when_the_branch_moves(hub, versions):
    with guarded():
        ModelSource("org/model")
        hub.add("org/model", versions[0])
        assert same(keeptune.load("org/model")[0], versions[1])
    assert same(keeptune.load("org/model")[0], versions[0])


def test_no_model_is_set_to_fetch_kernels(hub, versions, base, tmp_path, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    encoder = load_encoder(str(tiny.encoder(tmp_path)))[0]
    assert not any(
        one.use_kernels for one in (keeptune.load("org/model")[0], keeptune.load(base)[0], encoder)
    )


def test_an_encoder_takes_a_revision(hub, tmp_path):
    hub.add("org/encoder", tiny.encoder(tmp_path / "bert"), "v1")
    hub.add("org/encoder", tiny.encoder(tmp_path / "distilbert", "distilbert"))
    assert load_encoder("org/encoder@v1")[0].config.model_type == "bert"


def test_a_run_records_its_commit_and_its_adapter_stays_on_it(hub, versions, new_file, tmp_path):
    run = tmp_path / "run"
    keeptune.tune("org/model@v1", new_file, run, lora=2, adapter=True, **BRIEF)
    assert json.loads((run / "run.json").read_text())["revisions"] == {"org/model@v1": hub.old}
    card = (run / "model" / "README.md").read_text()
    assert 'base_model: "org/model"' in card and f'("org/model", revision="{hub.old}")' in card

    hub.repositories["org/model"].refs["v1"] = hub.new
    by_peft = AutoPeftModelForCausalLM.from_pretrained(run / "model")
    assert same(keeptune.load(run)[0], by_peft)
    with by_peft.disable_adapter():
        assert same(by_peft, versions[0])


def test_the_commit_that_a_run_started_from_serves_after_the_branch_moved(hub, versions, new_file, tmp_path):
    keeptune.tune("org/model", new_file, tmp_path / "run", **BRIEF)
    hub.add("org/model", versions[0])
    assert keeptune.tune(f"org/model@{hub.new}", new_file, tmp_path / "run", **BRIEF).base == "org/model"
    keeptune.chat(tmp_path / "run", base=True, prompt="a", max_new_tokens=1)
    fetched = [path for path, _ in hub.received if path.endswith(".safetensors")]
    assert fetched and all(hub.new in path for path in fetched)


def test_an_adapter_has_a_revision_and_names_that_of_its_base(hub, versions, tmp_path):
    first = peft_adapter(tmp_path / "first", versions[0], "v1")
    second = peft_adapter(tmp_path / "second", versions[1], "unsloth", seed=1)
    hub.add("org/adapter", tmp_path / "first", "early")
    hub.add("org/adapter", tmp_path / "second")
    assert same(keeptune.load("org/adapter@early")[0], first)
    assert same(keeptune.load("org/adapter")[0], second)
    with guarded():
        for base, faults in ("org/model", 1), ("org/model@v1", 0):
            old = ModelSource(base)
            assert len(adapter_faults(old, ModelSource("org/adapter@early", base=old))) == faults
    hub.stop()
    assert same(keeptune.load("org/adapter@early")[0], first)


@pytest.mark.parametrize("trouble", ["offline", "unreachable", 401, 403, 404, 429, 503])
def test_a_cached_model_opens_whatever_the_hub_answers(hub, versions, trouble, monkeypatch, capsys):
    keeptune.load("org/model")
    shutil.rmtree(hub.cache / "models--org--model" / ".no_exist")  # as `hf download` leaves the cache
    if trouble == "offline":
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    elif trouble == "unreachable":
        hub.stop()
    else:
        hub.failing = trouble, ""
    hub.received.clear()
    capsys.readouterr()
    model, tokenizer = keeptune.load("org/model")
    assert same(model, versions[1]) and tokenizer.chat_template == tiny.TEMPLATE
    assert len(hub.received) <= 2  # it does not retry
    assert capsys.readouterr().err.count("Using the cached copy of org/model") == (trouble != "offline")


def test_a_cached_gated_model_opens_without_a_login(hub, versions, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    keeptune.load("org/gated")
    monkeypatch.delenv("HF_TOKEN")
    hub.add("org/gated", versions[1])
    for _ in range(2):
        assert same(keeptune.load("org/gated")[0], versions[0])


@pytest.mark.parametrize(
    ("name", "token", "said"),
    [
        ("org/gated", None, r"gated, and needs a login \(401\).*hf auth login"),
        ("org/gated", READER, r"gated, and your account has no access \(403\). Ask for access"),
        ("org/private", None, r"no such repository, or it is private \(401\).*hf auth login"),
        ("org/model", "expired", r"does not accept your token \(401"),
        ("org/modle", TOKEN, r"no such repository.*\(404\). Check the spelling"),
        ("org/model@v9", None, r"no such revision \(404\)"),
    ],
)
def test_a_refusal_gives_its_cause(hub, name, token, said, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token or "")
    with pytest.raises(InputError, match=said):
        keeptune.load(name)


@pytest.mark.parametrize("paths", ["", "chat_template", "tokenizer.json", "00002-of"])
@pytest.mark.parametrize(
    ("status", "kind", "said"),
    [
        (403, InputError, r"denies permission \(403"),
        (429, RunError, r"rate limit is reached \(429\). Run again in 7 seconds"),
        (503, RunError, r"server error \(503\)"),
    ],
)
def test_a_failure_on_any_file_gives_its_cause(hub, paths, status, kind, said):
    hub.failing = status, paths
    for _ in range(2):  # the second time, some files are cached
        with pytest.raises(kind, match=said):
            keeptune.load("org/model")


def test_what_the_cache_lacks_is_not_blamed_on_the_model(hub, monkeypatch):
    ModelSource("org/model")
    for file in hub.cache.glob("*/snapshots/*/tokenizer*"):
        file.unlink()
    hub.failing = 503, ""
    for part, what in ("tokenizer", "tokenizer"), ("digest", "weights"):
        with pytest.raises(RunError, match=f"cache lacks the {what} .* server error"), guarded():
            getattr(ModelSource("org/model"), part)
    hub.stop()
    with pytest.raises(InputError, match="hub cannot be reached"):
        keeptune.load("org/gated")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        keeptune.load("org/gated")


def test_no_model_is_saved_without_processor_files_that_were_never_cached(hub, tmp_path):
    hub.add("org/seeing", families.save("gemma3", tmp_path / "gemma"))
    AutoModelForCausalLM.from_pretrained("org/seeing")
    ModelSource("org/seeing")  # which fetches the tokenizer
    hub.failing = 503, ""
    with pytest.raises(RunError, match=r"cache lacks the processor files .* server error"):
        keeptune.tune("org/seeing", families.ROWS, tmp_path / "run", **BRIEF)
    assert not (tmp_path / "run").exists()
    for hub.failing in None, (503, ""):
        keeptune.load("org/seeing")
    keeptune.tune("org/seeing", families.ROWS, tmp_path / "run", **BRIEF | {"max_length": 96})
    assert (tmp_path / "run" / "model" / families.PROCESSOR).is_file()


def test_a_repository_without_a_model_says_so(hub, tmp_path):
    (tmp_path / "empty").mkdir()
    hub.add("org/empty", tmp_path / "empty")
    with pytest.raises(InputError, match=r"has no config\.json"):
        keeptune.load("org/empty")


@pytest.mark.parametrize(
    ("name", "status", "said"),
    [("org/gated", None, "gated"), ("org/set", None, "no such repo"), ("org/set", 429, "rate limit")],
)
def test_a_data_set_gives_the_cause_too(hub, name, status, said, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", hub.url)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    hub.failing = status and (status, "")
    with pytest.raises(keeptune.KeeptuneError, match=f"{name}: no such file, and [a-z' ]*{said}"):
        list(Reader(name))
