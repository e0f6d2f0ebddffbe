"""The sweep that release 0.1 stored in tests/fixtures/format-1, on a clock where each run takes a minute."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import keeptune
from keeptune.jobs.sweep import runner

ARGUMENTS = {"steps": 4, "batch_size": 4, "max_length": 32, "lr": 3e-3, "probe_tokens": 100}
ARGUMENTS |= {"method": "anchor", "config": {"methods": {"anchor": {"min_tokens": 32}}}}
DONE = ["plain-lr0.003", "anchor-lr0.003", "plain-lr0.001"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.FORMAT_1, tmp_path / "stored"))


def figures(sweep):
    return {arm.name: (arm.learning, arm.forgetting, arm.seconds) for arm in sweep.with_status("done")}


def stored():
    return keeptune.SweepResult(**json.loads((tiny.FORMAT_1 / "sweep" / "result.json").read_bytes()))


@pytest.mark.usefixtures("no_charts")
def test_its_reports_are_rebuilt():
    result = keeptune.report("sweep")
    assert (list(figures(result)), result.arms) == (DONE, stored().arms)
    assert result.recommendation.command == stored().recommendation.command
    assert "<svg" in Path("sweep/report.html").read_text(encoding="utf-8")
    assert keeptune.report("sweep/arms/anchor-lr0.003").training.methods == ["anchor"]


@pytest.mark.usefixtures("no_charts")
def test_it_is_rerun_and_extended_without_training_an_arm_again(monkeypatch):
    calls, tune = [], runner.tune
    monkeypatch.setattr("keeptune.jobs.sweep.run.render_sweep", lambda *_, **__: "")
    monkeypatch.setattr(runner, "tune", lambda *given, **more: calls.append(given[2]) or tune(*given, **more))
    monkeypatch.setattr(runner, "monotonic", lambda: 60 * len(calls))
    result = keeptune.sweep("base", "rows.jsonl", "sweep", time="4m30s", **ARGUMENTS)
    assert (calls, figures(result)) == ([], figures(stored()))
    assert Path(result.recommendation.model) == Path("sweep/arms/plain-lr0.003/model").absolute()

    extended = figures(keeptune.sweep("base", "rows.jsonl", "sweep", time="5m30s", **ARGUMENTS))
    (added,) = calls
    assert extended.pop(added.name) and extended == figures(result)
