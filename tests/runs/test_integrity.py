"""Nothing that is damaged, replaced or missing is taken for what was stored."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import tiny
import torch

import keeptune
from keeptune import InputError
from keeptune.runs.atomic import replacing
from keeptune.train.gradients import Gradients

pytestmark = pytest.mark.usefixtures("no_charts")
BRIEF = tiny.QUICK | {"method": "plain", "steps": 2, "probe_tokens": 0}
ADAPTER = BRIEF | {"adapter": True, "lora": 2}


def zero_tensors(path):
    """The header stays, so the file still loads."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    path.write_bytes(content[:start] + bytes(len(content) - start))


def logits(model):
    return keeptune.load(model)[0](torch.arange(5, 25)[None]).logits


@pytest.mark.parametrize("stored_by", ["this release", "release 0.1"])
def test_an_adapter_is_refused_once_its_base_is_replaced(tmp_path, base, new_file, stored_by):
    start, run = shutil.copytree(base, tmp_path / "start"), tmp_path / "run"
    keeptune.tune(start, new_file, run, **ADAPTER)
    if stored_by == "release 0.1":
        (run / "model" / "keeptune.json").unlink()
        config = run / "model" / "adapter_config.json"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(start)})
        )
    tiny.save(start, tiny.model(seed=1))
    for job in (
        lambda: keeptune.tune(run, new_file, tmp_path / "next", **BRIEF),
        lambda: keeptune.check(start, run / "model", probe_tokens=50),
        lambda: keeptune.load(run),
    ):
        with pytest.raises(InputError, match="start is not the model that the adapter"):
            job()
    assert not keeptune.check(base, run, probe_tokens=50).faults  # the right one, under another name


def test_an_adapter_finds_its_local_base_or_says_how_to(tmp_path, monkeypatch, base, new_file):
    start = shutil.copytree(base, tmp_path / "far" / "start")
    keeptune.tune(start, new_file, tmp_path / "run", **ADAPTER)
    adapter = shutil.copytree(tmp_path / "run" / "model", tmp_path / "adapter")
    expected = logits(adapter)
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(InputError, match="set base_model_name_or_path"):
        logits(adapter)
    start.rename(tmp_path / "start")
    assert torch.equal(logits(adapter), expected)
    config = adapter / "adapter_config.json"
    config.write_text(config.read_text().replace(".../start", str(base)))
    assert torch.equal(logits(adapter), expected)


def test_a_finished_run_is_not_reported_without_its_model(tmp_path, base, new_file):
    def run():
        return keeptune.tune(base, new_file, tmp_path, **BRIEF)

    card = tmp_path / "model" / "README.md"
    result = run()
    assert "(8 of 150 rows read, in 0.053 epochs)" in card.read_text()
    card.write_text("My own words.")
    assert run() == result
    zero_tensors(tmp_path / "model" / "model.safetensors")
    for job in run, lambda: keeptune.load(tmp_path):
        with pytest.raises(InputError, match=r"model\.safetensors is damaged: its checksum"):
            job()
    (tmp_path / "model" / "keeptune.json").unlink()
    (tmp_path / "model" / "model.safetensors").unlink()
    with pytest.raises(InputError, match="has no weights"):
        run()
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(InputError, match="model is damaged: it is missing"):
        run()


@pytest.mark.parametrize("name", ["tasks.safetensors", "encoder/model.safetensors"])
def test_a_zeroed_task_model_is_refused_by_name(tmp_path, name):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [*tiny.task(0, 12), {"text": "no label"}])
    added = keeptune.tasks.add(tmp_path / "t", "a", data, model=tiny.encoder(tmp_path / "bert"), epochs=1)
    assert "of rows.jsonl cannot be used" in added.warnings[0]
    zero_tensors(tmp_path / "t" / name)
    with pytest.raises(InputError, match=f"{name} is damaged: its checksum"):
        keeptune.tasks.TaskClassifier(tmp_path / "t")


def test_a_zeroed_scorer_or_tracker_is_refused_by_name(tmp_path, base):
    keeptune.facts.meta_train(base, tiny.facts(6), tmp_path / "scorer", steps=1, config={"lora": 2})
    assert str(base) not in (tmp_path / "scorer" / "result.json").read_text()
    zero_tensors(tmp_path / "scorer" / "model" / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors is damaged: its checksum"):
        keeptune.facts.show(tmp_path / "scorer", [{"text": "the cat"}])
    tracker = keeptune.ForgettingTracker(2)
    tracker.update(torch.arange(2), torch.eye(2), torch.arange(2))
    tracker.save(path := tmp_path / "tracker.safetensors")
    zero_tensors(path)
    with pytest.raises(InputError, match=r"tracker\.safetensors .*damaged"):
        keeptune.ForgettingTracker.load(path)


def test_a_run_is_not_reused_once_its_reference_has_changed(tmp_path, base, new_file):
    reference = tiny.save(tmp_path / "reference", tiny.model(seed=1))
    options = BRIEF | {"method": "rho-1", "config": {"methods": {"rho-1": {"reference": str(reference)}}}}
    swept = options | {"probe_tokens": 50, "time": 1e-9}
    result = keeptune.tune(base, new_file, tmp_path / "run", **options)
    keeptune.sweep(base, new_file, tmp_path / "sweep", **swept)
    tiny.save(reference, tiny.model(seed=2))
    with pytest.raises(InputError, match="the reference of rho-1 has changed"):
        keeptune.tune(base, new_file, tmp_path / "run", **options)
    with pytest.raises(InputError, match="the reference of rho-1 has changed"):
        keeptune.sweep(base, new_file, tmp_path / "sweep", **swept)
    # A run that was stored with no such hash still opens.
    manifest = json.loads((tmp_path / "run" / "run.json").read_text())
    del manifest["inputs"]["reference of rho-1"]
    (tmp_path / "run" / "run.json").write_text(json.dumps(manifest))
    assert keeptune.tune(base, new_file, tmp_path / "run", **options) == result


@pytest.mark.parametrize("killed", [False, True])
def test_an_old_folder_outlasts_a_failed_replacement(tmp_path, monkeypatch, killed):
    target = tmp_path / "model"
    target.mkdir()
    (target / "weights").write_text("old")

    def fail(*_):
        shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-killed"))  # all that a kill leaves
        raise OSError

    with monkeypatch.context() as patch, pytest.raises(OSError), replacing(target) as partial:
        partial.mkdir()
        patch.setattr(Path, "replace", fail)
    if killed:
        target = tmp_path.with_name(f"{tmp_path.name}-killed") / "model"
        with pytest.raises(KeyboardInterrupt), replacing(target):
            raise KeyboardInterrupt
    assert (target / "weights").read_text() == "old"
    assert list(target.parent.iterdir()) == [target]


def test_an_interrupt_speaks_of_saving_only_where_there_is_a_checkpoint(
    tmp_path, monkeypatch, capfd, base, new_file
):
    compute = Gradients.compute
    monkeypatch.setattr(
        Gradients, "compute", lambda *given: signal.raise_signal(signal.SIGINT) or compute(*given)
    )
    with pytest.raises(KeyboardInterrupt):
        keeptune.tune(base, new_file, tmp_path / "run", **BRIEF)
    assert "to save it" in capfd.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        keeptune.tasks.add(tmp_path / "t", "a", tiny.task(0, 12), model=tiny.encoder(tmp_path / "bert"))
    errors = capfd.readouterr().err
    assert "Stopping" in errors and "save" not in errors.partition("Stopping")[2]
