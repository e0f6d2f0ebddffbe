import json
import shutil

import mock_hub
import pytest
import tiny
import torch
from mock_hub import READER, TOKEN
from transformers import AutoModelForCausalLM

import keeptune

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub.serving(tmp_path) as hub, monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", TOKEN)
        yield hub


@pytest.fixture
def run(forgetful, tmp_path):
    return shutil.copytree(forgetful, tmp_path / "run")


def test_only_the_model_and_its_card_are_uploaded_and_privately(hub, run, cli):
    (run / "model" / "README.md").write_text("# My own card")
    expected = {path.name: path.read_bytes() for path in (run / "model").iterdir()}
    (run / "model" / "customers.json").write_text("secret")
    (run / "model" / "checkpoint-1").mkdir()
    (run / "model" / "checkpoint-1" / "config.json").write_text("secret")

    code, out, _ = cli("push", run, "tuned", "--json")
    upload, repository = json.loads(out), hub.repositories["me/tuned"]
    assert code == 0 and repository.private
    assert repository.files == expected | {".gitattributes": repository.files[".gitattributes"]}
    assert upload["left_out"] == ["checkpoint-1/config.json", "customers.json"]
    assert (upload["repo"], upload["commit"]) == ("me/tuned", repository.refs["main"])
    loaded = AutoModelForCausalLM.from_pretrained("me/tuned").state_dict()
    assert all(torch.equal(loaded[name], weight) for name, weight in tiny.weights(run).items())


def test_a_repository_never_changes_who_can_see_it(hub, run, cli):
    code, out, _ = cli("push", run, "org/open", "--public")
    assert code == 0 and "public" in out and f"{hub.url}/org/open" in out
    assert not hub.repositories["org/open"].private
    keeptune.push(run / "model", "org/closed")
    hub.received.clear()
    for arguments, said in (["org/open"], "is public"), (["org/closed", "--public"], "is private"):
        code, _, errors = cli("push", run, *arguments)
        assert code == 2 and said in errors
    assert all(path == "/api/repos/create" for path, body in hub.received if body)
    assert hub.repositories["org/closed"].private


def test_the_files_of_an_earlier_model_are_removed_and_no_others(hub, run, tmp_path):
    (earlier := tmp_path / "earlier").mkdir()
    for name in "adapter_config.json", "model-00001-of-00002.safetensors", "LICENSE", "config.json":
        (earlier / name).write_text("old")
    hub.add("org/model", earlier, private=True)
    upload = keeptune.push(run, "org/model")
    assert upload.removed == ["adapter_config.json", "model-00001-of-00002.safetensors"]
    assert hub.repositories["org/model"].files.keys() == {"LICENSE", *upload.files}


def test_a_run_of_the_first_release_gets_a_card_without_its_file_names(hub):
    keeptune.push(tiny.FORMAT_1 / "finished", "org/model")
    card = hub.repositories["org/model"].files["README.md"]
    assert b"made with keeptune" in card and b"rows.jsonl" not in card


@pytest.mark.parametrize("stored", ["finished/model", "k-adapter"])
def test_a_model_of_the_first_release_is_uploaded_whole(hub, stored):
    keeptune.push(saved := tiny.FORMAT_1 / stored, "org/model")
    names = {path.relative_to(saved).as_posix() for path in saved.rglob("*") if path.is_file()}
    assert names <= hub.repositories["org/model"].files.keys()
    expected = tiny.plain_loss(*keeptune.load(saved), tiny.sentences(1))
    assert tiny.plain_loss(*keeptune.load("org/model"), tiny.sentences(1)) == expected
    hub.stop()
    assert tiny.plain_loss(*keeptune.load("org/model"), tiny.sentences(1)) == expected


def test_the_path_of_an_adapters_base_is_not_uploaded(hub, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    (folder / "adapter_model.safetensors").write_text("weights")
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "/clients/acme/base"}))
    keeptune.push(folder, "org/adapter")
    config = json.loads(hub.repositories["org/adapter"].files["adapter_config.json"])
    assert config == {"base_model_name_or_path": ".../base"}


@pytest.mark.parametrize(
    ("token", "failing", "expected", "said"),
    [
        ("", None, 2, "not logged in"),
        ("expired", None, 2, "does not accept your token"),
        (READER, None, 2, "your token may write to"),
        (TOKEN, (429, "create"), 3, "rate limit"),
        (TOKEN, (503, "blobs"), 3, "server error (503)"),
        (TOKEN, (500, "commit"), 3, "server error (500)"),
    ],
)
def test_a_failed_upload_gives_its_cause(hub, forgetful, cli, monkeypatch, token, failing, expected, said):
    hub.failing = failing
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", token)
        code, _, errors = cli("push", forgetful, "org/model")
    assert code == expected and said in errors and TOKEN not in errors
    assert all(len(repository.commits) == 1 for repository in hub.repositories.values())


def test_bad_input_is_refused_before_any_request(hub, run, tmp_path):
    with pytest.raises(keeptune.InputError, match="OWNER/NAME"):
        keeptune.push(run, "a/b/c")
    (run / "model" / "model.safetensors").write_text("cut short")
    for folder, said in [
        (run, "damaged"),
        (tmp_path, "not the folder of a run"),
        (tiny.FORMAT_1 / "unfinished", "has not finished"),
        (tiny.FORMAT_1 / "sweep", "a sweep"),
    ]:
        with pytest.raises(keeptune.InputError, match=said):
            keeptune.push(folder, "org/model")
    assert not hub.received
