"""The folders that release 0.1 wrote for the `facts` commands still open."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import keeptune
from keeptune.jobs.facts.training import ArmTrainer

OPTIONS = {"epochs": 2, "batch_size": 1, "lora": 2}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.FORMAT_1, tmp_path / "format-1"))
    monkeypatch.setattr("keeptune.jobs.facts.run.render_facts", lambda _: "")


def written(name):
    return json.loads((tiny.FORMAT_1 / "facts" / name / "result.json").read_text())


@pytest.mark.parametrize("name", ["run", "periods"])
def test_a_report_is_rebuilt_from_the_whole_result(name):
    assert keeptune.report(f"facts/{name}").model_dump(mode="json", exclude_unset=True) == written(name)
    assert "plain" in Path(f"facts/{name}/report.html").read_text(encoding="utf-8")


def test_each_command_finds_its_work_done(monkeypatch):
    monkeypatch.delattr(ArmTrainer, "train")
    sizes = {"size": 2, "validation_size": 2, "config": {"scorer_size": 2}}
    built = keeptune.facts.build("base", "facts/facts.jsonl", "facts/sets", **sizes)
    assert built.model_dump(mode="json") == written("sets")
    arms = {"method": ["plain", "oracle", "train-attention"], "scorer": "scorer", "lr": [0.01, 0.1]}
    run = keeptune.facts.run("base", "facts/sets", "facts/run", **arms, **OPTIONS)
    assert run.model_dump(mode="json")["arms"] == written("run")["arms"]
    periods = keeptune.facts.periods("base", "facts/wiki", "facts/periods", lr=0.01, batch_size=2, lora=2)
    assert periods.model_dump(mode="json")["arms"] == written("periods")["arms"]


def test_an_unfinished_run_resumes_from_its_checkpoint(capsys):
    (arm,) = keeptune.facts.run("base", "facts/sets", "facts/unfinished", lr=0.01, **OPTIONS).arms
    assert "at step 3 of 4" in capsys.readouterr().err
    (finished,) = Path("facts/unfinished/arms").iterdir()
    unbroken = json.loads(Path("facts/run/arms", finished.name).read_text())
    assert [reading.model_dump() for reading in arm.curve] == unbroken["curve"]
