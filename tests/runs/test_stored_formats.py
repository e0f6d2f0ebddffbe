"""What users stored opens in every later release. The fixtures were written by the release that
introduced their format, and are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from tiny import FORMAT_1

import keeptune
from keeptune.runs.folder import RunFolder

OPTIONS = {"steps": 6, "batch_size": 4, "max_length": 32, "lr": 1e-2, "probe_tokens": 150}


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "format-1"))


def test_a_finished_run_opens_whole(stored):
    run = stored / "finished"
    written = json.loads((run / "result.json").read_text())
    result = keeptune.report(run)
    assert result.model_dump(mode="json", exclude_unset=True) == written
    run_data = RunFolder(run).run_data()
    assert len(run_data.items) == sum(probe["items"] for probe in written["probes"].values())
    assert [step.step for step in run_data.log] == [1, 2, 3, 4, 5, 6]
    assert run_data.curve and run_data.generations
    assert result.verdict.headline in (run / "report.html").read_text()


def test_its_command_still_finds_it_finished_and_its_model_scores_the_same(stored):
    result = keeptune.tune(stored / "base", stored / "rows.jsonl", stored / "finished", **OPTIONS)
    assert result == RunFolder(FORMAT_1 / "finished").result()
    checked = keeptune.check(stored / "base", stored / "finished", probe_tokens=150)
    assert checked.builtin.loss_after == pytest.approx(result.builtin.loss_after, abs=1e-4)


def test_an_unfinished_run_resumes_from_its_checkpoint(stored, capsys):
    result = keeptune.tune(stored / "base", stored / "rows.jsonl", stored / "unfinished", **OPTIONS)
    assert "checkpoint at step 3 of 6" in capsys.readouterr().err
    resumed, unbroken = (RunFolder(stored / name).run_data() for name in ("unfinished", "finished"))
    assert [step.loss for step in resumed.log[:3]] == pytest.approx([step.loss for step in unbroken.log[:3]])
    # The fourth step's loss comes from the stored weights alone.
    assert resumed.log[3].loss == pytest.approx(unbroken.log[3].loss, abs=1e-4)
    assert result.probes["held-out"].change == pytest.approx(
        unbroken.result.probes["held-out"].change, rel=0.2
    )


def test_a_scorer_a_k_adapter_and_a_task_model_answer_as_they_did(stored):
    then = json.loads((stored / "answers.json").read_text())
    (tokens,) = keeptune.facts.show(stored / "scorer", [{"text": then["text"]}]).documents
    _, *trained = then["scorer"]  # a first token's weight is never trained, and is shown as the mean
    weights = [sum(trained) / len(trained), *trained]
    assert [token.weight for token in tokens] == pytest.approx(weights, abs=1e-5)
    loss = tiny.plain_loss(*keeptune.load(stored / "k-adapter"), [then["text"]])
    assert loss == pytest.approx(then["k-adapter"], abs=1e-4)
    classifier = keeptune.tasks.TaskClassifier(stored / "tasks")
    now = [classifier.predict(name, [then["text"]])[0].probabilities["yes"] for name in classifier.tasks]
    assert now == pytest.approx(then["tasks"], abs=1e-5)
    assert len(keeptune.tasks.add(stored / "tasks", "new", tiny.task(0, 12), epochs=1).tasks) == 3


def test_a_tracker_keeps_its_counts():
    scores = keeptune.ForgettingTracker.load(FORMAT_1 / "tracker.safetensors").scores()
    assert (scores["forgetting_events"].tolist(), scores["first_learned"].tolist()) == ([1, 0], [1, 3])
