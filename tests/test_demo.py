import pytest

import keeptune
from keeptune.jobs.measurement import Measurement


def test_the_demo_compares_two_runs_that_share_the_base_scores(tmp_path, monkeypatch, base):
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "cache"))
    measured, read = [], Measurement.read
    monkeypatch.setattr(Measurement, "read", lambda *given: measured.append(given[3]) or read(*given))
    results = keeptune.demo(tmp_path / "demo", model=base)
    assert measured == ["the base model", "the tuned model", "the tuned model"]
    assert [result.training.methods for result in results.values()] == [["plain"], ["anchor"]]
    page = (tmp_path / "demo" / "report.html").read_text()
    assert all(f"{name}/report.html" in page and results[name].verdict.headline in page for name in results)


def test_the_demo_leaves_another_folder_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(keeptune.InputError, match="not the folder of a demo"):
        keeptune.demo(tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
