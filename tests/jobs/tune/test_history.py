import json
import random
import shutil
from pathlib import Path

import pytest
import tiny
from transformers import AutoModelForCausalLM

import keeptune
from keeptune import InputError
from keeptune.inputs.reader import Reader
from keeptune.jobs.tune.inputs import Inputs
from keeptune.jobs.tune.plan import make_plan
from keeptune.models.source import ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.setup.settings import TuneSettings

pytestmark = pytest.mark.usefixtures("no_charts")
RUN = {"steps": 30, "batch_size": 4, "max_length": 32, "lr": 5e-3, "probe_tokens": 600}
BRIEF = tiny.QUICK | {
    "steps": 2,
    "config": {"methods": {"anchor": {"min_tokens": 32, "directions": 0, "trim": 0}}},
}
PLAIN = tiny.QUICK | {"method": "plain", "steps": 2}
ROOMY = {"max_length": 64, "config": {"behaviour": False}}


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
    followed = keeptune.tune(first, later_file, tmp_path / "a", text=False, **RUN)
    bare = keeptune.tune(first / "model", later_file, tmp_path / "b", text=False, **RUN)
    assert not bare.line
    assert followed.probes["held-out"].change < 0.7 * bare.probes["held-out"].change < 0
    before, taught = invoice_loss(base), invoice_loss(first / "model")
    kept, lost = ((before - invoice_loss(tmp_path / name / "model")) / (before - taught) for name in "ab")
    assert lost < 0.8 < kept
    assert followed.line[0].kept == pytest.approx(kept, abs=0.03)


def test_the_line_holds_every_stage_and_needs_only_the_last_folder(tmp_path, first, later_file, old_file):
    start = shutil.copytree(first, tmp_path / "1")
    second = keeptune.tune(start, later_file, tmp_path / "2", **BRIEF)
    shutil.rmtree(start)
    third = keeptune.tune(tmp_path / "2", old_file, tmp_path / "3", **BRIEF)
    taught = RunFolder(first).result().probes["held-out"]
    assert second.probes["stage-1"].loss_before == pytest.approx(taught.loss_after, abs=1e-5)
    assert [len(lesson.losses) for lesson in third.line] == [3, 2, 1]
    end = third.probes["stage-1"].loss_after
    assert third.line[0].losses == [taught.loss_after, second.probes["stage-1"].loss_after, end]
    assert third.line[0].kept == pytest.approx((end - taught.loss_before) / taught.change)
    page = (tmp_path / "3" / "report.html").read_text()
    assert all(name in page for name in ("invoices.jsonl", "codes.jsonl", "old.test.jsonl"))


def test_a_stage_that_was_not_measured_leaves_a_gap(tmp_path, first, later_file, old_file):
    keeptune.tune(first, later_file, tmp_path / "2", **BRIEF | {"probe_tokens": 0})
    third = keeptune.tune(tmp_path / "2", old_file, tmp_path / "3", **BRIEF)
    assert [lesson.probe for lesson in third.line] == ["stage-1", "stage-3"]
    assert third.line[0].losses[1] is None
    assert any("No probe of stage 2" in warning for warning in third.warnings)


def test_no_text_stores_no_rows_and_the_data_is_read_again(tmp_path, base, new_file, later_file):
    data = Path(shutil.copy(new_file, tmp_path))
    for name, text in ("open", True), ("private", False):
        keeptune.tune(base, data, tmp_path / name, text=text, **BRIEF)
        keeptune.tune(tmp_path / name, later_file, tmp_path / f"{name}-2", **BRIEF)
    (lesson,) = json.loads((tmp_path / "private" / "lessons.json").read_text())["lessons"]
    assert lesson["rows"] == lesson["probe"] == []
    assert json.loads((tmp_path / "private-2" / "lessons.json").read_text())["lessons"][0]["rows"] == []
    for name, quoted in ("open-2", True), ("private-2", False):
        items = RunFolder(tmp_path / name).run_data().items
        assert any("QTY" in "".join(item.pieces) for item in items) == quoted
    assert tiny.same_weights(tmp_path / "open-2", tmp_path / "private-2")
    tiny.write_rows(data, tiny.invoices(150, seed=1))
    changed = keeptune.tune(tmp_path / "private", later_file, tmp_path / "changed", **BRIEF)
    assert any("is gone or has changed" in warning for warning in changed.warnings)


def test_a_run_stored_without_lessons_is_followed_from_its_data(tmp_path, monkeypatch, later_file):
    monkeypatch.chdir(shutil.copytree(tiny.FORMAT_1, tmp_path / "stored"))
    result = keeptune.tune("finished", later_file, "next", **BRIEF)
    taught = RunFolder("finished").result().probes["held-out"]
    assert result.probes["stage-1"].loss_before == pytest.approx(taught.loss_after, abs=1e-4)


def test_an_unchanged_model_keeps_all_its_gain_though_some_rows_steer(tmp_path, first, later_file):
    result = keeptune.tune(first, later_file, tmp_path, budget="2%", **BRIEF | {"lr": 1e-9})
    assert "stage-1" in result.steering.drift
    assert result.line[0].kept == pytest.approx(1, abs=1e-4)
    with pytest.raises(InputError, match="holds another run"):
        keeptune.tune(first / "model", later_file, tmp_path, budget="2%", **BRIEF | {"lr": 1e-9})


def test_an_earlier_probe_is_not_replayed_from_the_old_data(tmp_path, capsys, first, new_file, later_file):
    keeptune.tune(first, later_file, tmp_path, anchor_data=new_file, **BRIEF)
    assert "are also in a probe, and are not replayed" in capsys.readouterr().err


def test_a_newer_format_of_lessons_is_refused(tmp_path, first, later_file):
    start = shutil.copytree(first, tmp_path / "1")
    (start / "lessons.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade keeptune"):
        keeptune.tune(start, later_file, tmp_path / "2", **BRIEF)


def test_rows_outlast_a_cleared_cache_and_any_size_limit(tmp_path, monkeypatch, first, later_file):
    monkeypatch.setenv("KEEPTUNE_CACHE_GB", "0")
    assert keeptune.cache(clear=True).kept_size
    result = keeptune.tune(first, later_file, tmp_path, **PLAIN)
    taught = RunFolder(first).result().probes["held-out"]
    assert result.probes["stage-1"].loss_before == pytest.approx(taught.loss_after, abs=1e-5)


def test_without_the_cache_the_data_is_found_or_asked_for(tmp_path, monkeypatch, cli, chat, later_file):
    (tmp_path / "far").mkdir()
    rows = [{"prompt": row[:8], "completion": row[9:]} for row in tiny.invoices(60)]
    data, run, options = tiny.write_rows(tmp_path / "far" / "a.jsonl", rows), tmp_path / "1", PLAIN | ROOMY
    taught = keeptune.tune(chat, data, run, system="the cat", **options).probes["held-out"]
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "another machine"))
    other = tiny.write_rows(tmp_path / "a.jsonl", rows[1:])
    for given in [], ["--earlier-data", other]:
        code, _, errors = cli("tune", run, later_file, "--out", tmp_path / "2", *given)
        assert (code, "a.jsonl is gone" in errors, "--earlier-data" in errors) == (2, True, True)
    renamed = data.rename(tmp_path / "far" / "b.jsonl")
    results = [keeptune.tune(run, later_file, tmp_path / "2", earlier_data=renamed, **options)]
    renamed.replace(other)  # beside the run, under its old name
    results.append(keeptune.tune(run, later_file, tmp_path / "3", **options))
    for result in results:
        assert result.probes["stage-1"].loss_before == pytest.approx(taught.loss_after, abs=1e-5)
    with pytest.raises(InputError, match="needs a run folder"):
        keeptune.tune(chat, later_file, tmp_path / "4", earlier_data=other, **options)


def test_a_folder_that_keeps_its_rows_stands_alone(tmp_path, monkeypatch, base, later_file):
    rows = [{"text": row} for row in tiny.invoices(60)]
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "cache"))
    keeptune.tune(base, rows, tmp_path / "a", keep_rows=True, **PLAIN)
    keeptune.tune(base, rows, tmp_path / "b", **PLAIN)
    without = shutil.copytree(tmp_path / "b", tmp_path / "c")
    keeptune.tune(base, rows, tmp_path / "b", keep_rows=True, **PLAIN)  # also once it has finished
    assert (tmp_path / "a" / "lessons.json").read_text() == (tmp_path / "b" / "lessons.json").read_text()
    assert keeptune.cache(forget_rows=True).kept_size == 0
    with pytest.raises(InputError, match="not in the cache"):
        keeptune.tune(without, later_file, tmp_path / "2", **PLAIN)
    with pytest.raises(InputError, match="no longer has the rows"):
        keeptune.tune(base, rows, without, keep_rows=True, **PLAIN)
    assert "stage-1" in keeptune.tune(tmp_path / "b", later_file, tmp_path / "2", **PLAIN).probes


def test_rows_that_an_old_folder_holds_go_forward_in_the_cache_alone(tmp_path, later_file, old_file):
    start = shutil.copytree(tiny.FORMAT_1 / "finished", tmp_path / "1")
    row, probe = ({"ids": ids, "trained": [False, True, True]} for ids in ([7, 8, 9], [10, 11, 12]))
    lesson = {"data": "/home/owner/rows.jsonl", "digest": "0", "held_out": True, "reading": {"system": None}}
    figures = {"probe": "stage-1", "data": lesson["data"], "methods": [], "loss_before": 9, "losses": [5]}
    lesson |= {"figures": figures, "rows": [row], "probe": [{"line": 1, "parts": [probe]}]}
    (start / "lessons.json").write_text(json.dumps({"format": 1, "lessons": [lesson]}))
    keeptune.tune(start, later_file, tmp_path / "2", **PLAIN)
    assert not any(b"/home/owner" in file.read_bytes() for file in (tmp_path / "2").glob("*.*"))
    assert json.loads((tmp_path / "2" / "lessons.json").read_text())["lessons"][0]["rows"] == []
    plan = planned(tmp_path / "2", old_file)
    assert [tokens.ids for tokens in plan.language.earlier_rows[0]] == [row["ids"]]
    assert plan.history.probes()[0].items[0].parts[0].ids == probe["ids"]


def planned(run, data):
    inputs = Inputs(ModelSource(run), Reader(data), [], {})
    return make_plan(inputs, TuneSettings(**PLAIN | {"method": ["plain"]}), [], {})


def test_several_weighted_files_are_read_again_after_no_text(tmp_path, base, later_file):
    (tmp_path / "far").mkdir()
    light = tiny.write_rows(tmp_path / "far" / "a.jsonl", tiny.sentences(30))
    heavy = tmp_path / "far" / "b.csv"
    heavy.write_text("\n".join(["text", *(f'"ć {row}"' for row in tiny.invoices(30))]), encoding="cp1250")
    options = PLAIN | {"encoding": f"{heavy}=cp1250"}
    for name, text in ("open", True), ("private", False):
        keeptune.tune(base, {light: 1, heavy: 3}, tmp_path / name, text=text, **options)
    assert "far" not in (tmp_path / "private" / "run.json").read_text()
    stored, read_again = (planned(tmp_path / name, later_file) for name in ("open", "private"))
    assert len(stored.language.earlier_rows[0]) > 90
    assert read_again.language.earlier_rows == stored.language.earlier_rows
    assert read_again.history.probes()[0].items == stored.history.probes()[0].items


@pytest.mark.parametrize("text", [True, False])
def test_taught_documents_are_replayed_whole_and_measured(tmp_path, base, later_file, text):
    (tmp_path / "handbook").mkdir()
    for number in range(3):
        (tmp_path / "handbook" / f"{number}.md").write_text(" ".join(tiny.invoices(7, number)))
    first = keeptune.tune(base, tmp_path / "handbook", tmp_path / "1", text=text, **PLAIN)
    assert not any(
        item.pieces for item in RunFolder(tmp_path / "1").run_data().items if "/" not in item.probe
    )
    plan = planned(tmp_path / "1", later_file)
    replayed = {tuple(row.ids[:8]) for row in plan.language.earlier_rows[0]}
    measured = {tuple(part.ids[:8]) for item in plan.history.probes()[0].items for part in item.parts}
    assert measured and measured <= replayed
    assert len(plan.language.earlier_rows[0]) == len(planned(base, tmp_path / "handbook").examples)
    second = keeptune.tune(tmp_path / "1", later_file, tmp_path / "2", **PLAIN | {"lr": 1e-9})
    assert second.probes["stage-1"].items == first.probes["trained-on"].items
    assert second.line[0].losses[0] == pytest.approx(second.probes["stage-1"].loss_before, abs=1e-5)


def test_a_text_that_was_stored_without_its_measured_part_is_replayed_whole(tmp_path, later_file):
    start = shutil.copytree(tiny.FORMAT_1 / "finished", tmp_path / "1")
    row, probe = (
        {"ids": ids, "trained": [False, True, True], "digest": 5} for ids in ([7, 8, 9], [10, 11, 12])
    )
    lesson = {
        "data": "a.md",
        "digest": "0",
        "held_out": False,
        "trained_on": True,
        "reading": {"system": None},
    }
    figures = {"probe": "stage-1", "data": "a.md", "methods": [], "loss_before": 9, "losses": [5]}
    lesson |= {
        "figures": figures,
        "rows": [row],
        "probe": [{"line": 1, "parts": [probe]}],
        "probe_digests": [5],
    }
    (start / "lessons.json").write_text(json.dumps({"format": 1, "lessons": [lesson]}))
    (replayed,) = planned(start, later_file).language.earlier_rows
    assert [tokens.ids for tokens in replayed] == [row["ids"], probe["ids"]]


def test_a_repair_does_not_silently_undo_an_earlier_stage(tmp_path, base, new_file):
    options = tiny.QUICK | {"method": "plain", "steps": 1, "probe_tokens": 0}
    keeptune.tune(base, new_file, tmp_path / "first", **options)
    keeptune.tune(
        tmp_path / "first", [{"text": text} for text in tiny.sentences(20)], tmp_path / "second", **options
    )
    with pytest.raises(keeptune.InputError, match="stage before as BASE"):
        keeptune.repair(base, tmp_path / "second", new_file, tmp_path / "mended", budget="2%")
