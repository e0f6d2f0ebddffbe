import json
import random
import shutil
from pathlib import Path

import pytest
import tiny
from transformers import AutoModelForCausalLM

import keeptune
from keeptune import InputError
from keeptune.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_charts")
RUN = {"steps": 30, "batch_size": 4, "max_length": 32, "lr": 5e-3, "probe_tokens": 600}


@pytest.fixture(scope="module")
def later_file(tmp_path_factory):
    draws = random.Random(0)
    rows = ["INV-" + "".join(draws.choices("xyzw/", k=14)) for _ in range(150)]
    return tiny.write_rows(tmp_path_factory.mktemp("later") / "codes.jsonl", rows)


@pytest.fixture(scope="module")
def first(tmp_path_factory, base, new_file):
    """Its data is gone, so only the run folder knows what it taught."""
    folder = tmp_path_factory.mktemp("first")
    data = Path(shutil.copy(new_file, folder))
    keeptune.tune(base, data, folder / "run", **RUN)
    data.unlink()
    return folder / "run"


def invoice_loss(folder):
    return tiny.plain_loss(
        AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer(), tiny.invoices(40, seed=3)
    )


def test_a_run_folder_protects_what_a_bare_model_folder_loses(tmp_path, base, first, later_file):
    followed = keeptune.tune(first, later_file, tmp_path / "a", **RUN)
    bare = keeptune.tune(first / "model", later_file, tmp_path / "b", **RUN)
    assert not bare.line
    assert followed.probes["held-out"].change < 0.7 * bare.probes["held-out"].change < 0
    before, taught = invoice_loss(base), invoice_loss(first / "model")
    kept, lost = ((before - invoice_loss(tmp_path / name / "model")) / (before - taught) for name in "ab")
    assert lost < 0.8 < kept
    assert followed.line[0].kept == pytest.approx(kept, abs=0.03)


def test_the_line_holds_every_stage_and_needs_only_the_last_folder(tmp_path, first, later_file, old_file):
    start = shutil.copytree(first, tmp_path / "1")
    second = keeptune.tune(start, later_file, tmp_path / "2", **tiny.QUICK)
    shutil.rmtree(start)
    third = keeptune.tune(tmp_path / "2", old_file, tmp_path / "3", **tiny.QUICK)
    taught = RunFolder(first).result().probes["held-out"]
    assert second.probes["stage-1"].loss_before == pytest.approx(taught.loss_after, abs=1e-5)
    assert [len(lesson.losses) for lesson in third.line] == [3, 2, 1]
    end = third.probes["stage-1"].loss_after
    assert third.line[0].losses == [taught.loss_after, second.probes["stage-1"].loss_after, end]
    assert third.line[0].kept == pytest.approx((end - taught.loss_before) / taught.change)
    page = (tmp_path / "3" / "report.html").read_text()
    assert all(name in page for name in ("invoices.jsonl", "codes.jsonl", "old.test.jsonl"))


def test_a_stage_that_was_not_measured_leaves_a_gap(tmp_path, first, later_file, old_file):
    keeptune.tune(first, later_file, tmp_path / "2", **tiny.QUICK | {"probe_tokens": 0})
    third = keeptune.tune(tmp_path / "2", old_file, tmp_path / "3", **tiny.QUICK)
    assert [lesson.probe for lesson in third.line] == ["stage-1", "stage-3"]
    assert third.line[0].losses[1] is None
    assert any("No probe of stage 2" in warning for warning in third.warnings)


def test_no_text_stores_no_rows_and_the_data_is_read_again(tmp_path, base, new_file, later_file):
    data = Path(shutil.copy(new_file, tmp_path))
    for name, text in ("open", True), ("private", False):
        keeptune.tune(base, data, tmp_path / name, text=text, **tiny.QUICK)
        keeptune.tune(tmp_path / name, later_file, tmp_path / f"{name}-2", **tiny.QUICK)
    (lesson,) = json.loads((tmp_path / "private" / "lessons.json").read_text())["lessons"]
    assert lesson["rows"] == lesson["probe"] == []
    assert json.loads((tmp_path / "private-2" / "lessons.json").read_text())["lessons"][0]["rows"] == []
    for name, quoted in ("open-2", True), ("private-2", False):
        items = RunFolder(tmp_path / name).evidence().items
        assert any("QTY" in "".join(item.pieces) for item in items) == quoted
    assert tiny.same_weights(tmp_path / "open-2", tmp_path / "private-2")
    tiny.write_rows(data, tiny.invoices(150, seed=1))
    changed = keeptune.tune(tmp_path / "private", later_file, tmp_path / "changed", **tiny.QUICK)
    assert any("is gone or has changed" in warning for warning in changed.warnings)


def test_a_run_stored_without_lessons_is_followed_from_its_data(tmp_path, monkeypatch, later_file):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", tmp_path / "stored"))
    result = keeptune.tune("finished", later_file, "next", **tiny.QUICK)
    taught = RunFolder("finished").result().probes["held-out"]
    assert result.probes["stage-1"].loss_before == pytest.approx(taught.loss_after, abs=1e-4)


def test_an_unchanged_model_keeps_all_its_gain_though_some_rows_steer(tmp_path, first, later_file):
    result = keeptune.tune(first, later_file, tmp_path, budget="2%", **tiny.QUICK | {"lr": 1e-9})
    assert "stage-1" in result.steering.drift
    assert result.line[0].kept == pytest.approx(1, abs=1e-4)
    with pytest.raises(InputError, match="holds another run"):
        keeptune.tune(first / "model", later_file, tmp_path, budget="2%", **tiny.QUICK | {"lr": 1e-9})


def test_an_earlier_probe_is_not_replayed_from_the_old_data(tmp_path, capsys, first, new_file, later_file):
    keeptune.tune(first, later_file, tmp_path, anchor_data=new_file, **tiny.QUICK)
    assert "are also in a probe, and are not replayed" in capsys.readouterr().err


def test_a_newer_format_of_lessons_is_refused(tmp_path, first, later_file):
    start = shutil.copytree(first, tmp_path / "1")
    (start / "lessons.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade keeptune"):
        keeptune.tune(start, later_file, tmp_path / "2", **tiny.QUICK)
