"""The study that release 0.1 stored in tests/fixtures/format-1."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import keeptune
from keeptune.jobs.study import run

PLAN = {
    "model": {"pretrained": "base"},
    "data": {"rows": {"source": "rows.jsonl"}},
    "max_length": 16,
    "batch_size": 4,
    "probe_tokens": 100,
    "values": {"lr": 1e-3},
    "stages": [
        {"name": "first", "data": [{"name": "rows", "to": 0.5}], "lr": 3e-3}
        | {"method": "anchor", "methods": {"anchor": {"min_tokens": 32}}},
        {"name": "second", "data": [{"name": "rows", "from": 0.5}], "lr": "$lr"}
        | {"lora": 2, "epochs": 2, "stop": {"probe": "rows"}},
    ],
}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.FORMAT_1, tmp_path / "stored"))


def stored():
    return json.loads((tiny.FORMAT_1 / "study" / "result.json").read_bytes())


def test_its_report_is_rebuilt():
    assert keeptune.report("study").model_dump(mode="json", exclude_unset=True) == stored()
    assert "<svg" in Path("study/report.html").read_text(encoding="utf-8")


def test_it_is_rerun_and_extended_without_training_a_stage_again(monkeypatch):
    trained, train_stage = [], run.train_stage
    monkeypatch.setattr(run, "render_study", lambda _: "")
    monkeypatch.setattr(run, "train_stage", lambda job, *rest: trained.append(job) or train_stage(job, *rest))
    result = keeptune.study(PLAN, "study")
    assert (trained, result.runs) == ([], keeptune.StudyResult(**stored()).runs)

    old, new = keeptune.study(PLAN, "study", values={"lr": [1e-3, 1e-2]}).runs
    assert [job.key for job in trained] == [new.stages[1].key]
    assert (old, new.stages[0]) == (result.runs[0], old.stages[0])
