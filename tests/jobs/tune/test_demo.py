from functools import partial

import pytest

import keeptune
from keeptune.jobs.tune.demo import demo_rows
from keeptune.setup.measurement import Measurement


def test_the_demo_compares_two_runs_that_share_the_base_scores(tmp_path, monkeypatch, no_charts, chat):
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("keeptune.jobs.tune.demo.tune", partial(keeptune.tune, steps=2, lr=1e-3))
    measured, read = [], Measurement.read
    monkeypatch.setattr(Measurement, "read", lambda *given: measured.append(given[3]) or read(*given))
    results = keeptune.demo(tmp_path / "demo", model=chat)
    assert measured == ["the tuned model", "the base model", "the tuned model"]
    assert [result.training.methods for result in results.values()] == [["plain"], ["anchor"]]
    page = (tmp_path / "demo" / "report.html").read_text()
    assert all(f"{name}/report.html" in page and results[name].verdict.headline in page for name in results)
    assert "Hi, how are you?" in page
    assert [result.task.items for result in results.values()] == [48, 48]


def test_the_demo_is_scored_on_tickets_that_it_does_not_train_on():
    taught, scored = ({row["prompt"] for row in demo_rows(held_out)} for held_out in (False, True))
    assert (len(taught), len(scored), taught & scored) == (144, 48, set())


def test_the_demo_leaves_another_folder_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(keeptune.InputError, match="not the folder of a demo"):
        keeptune.demo(tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
