import json
import shutil
from pathlib import Path

import pytest
import tiny
from safetensors.torch import load_file, save_file
from sklearn.metrics import f1_score

import keeptune
from keeptune.inputs.rows import Labelled
from keeptune.jobs.tasks import serving
from keeptune.jobs.tasks.data import in_orders, open_tasks, score_of
from keeptune.jobs.tasks.network import load_encoder
from keeptune.jobs.tasks.run import figures
from keeptune.jobs.tasks.trainer import LamolTrainer, TaskTrainer
from keeptune.models.source import ModelSource

QUICK = {"epochs": 3, "batch_size": 4, "lr": 1e-2}
TEXTS = [row["text"] for row in tiny.task(0, 6, seed=9)]


@pytest.fixture(scope="module")
def one_task(tmp_path_factory, bert):
    """Do not change it."""
    out = tmp_path_factory.mktemp("tasks") / "model"
    options = QUICK | {"config": {"methods": {"ctr-strict": {"mask_rate": 1}}}}
    keeptune.tasks.add(out, "first", tiny.task(0), model=bert, method="ctr-strict", max_length=24, **options)
    return out


@pytest.fixture
def folder(one_task, tmp_path):
    return shutil.copytree(one_task, tmp_path / "model")


def test_a_task_is_added_from_its_file_alone_and_served(folder, tmp_path, cli):
    before = keeptune.tasks.TaskClassifier(folder).predict("first", TEXTS)
    assert [one.label for one in before] == ["no", "yes"] * 3
    rows = [{"text": "the cat", "aspect": row["text"], "label": f"=é {row['label']}"} for row in tiny.task(1)]
    file = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    code, printed, _ = cli(
        "tasks", "add", folder, "second", file, "--epochs", 4, "--batch-size", 4, "--lr", 0.01, "--json"
    )
    first, second = json.loads(printed)["tasks"]
    assert (code, second["rows"], second["score"]["rows"], list(second["draws_on"])) == (0, 22, 2, ["first"])
    assert second["free"] < first["free"]
    classifier = keeptune.tasks.TaskClassifier(folder)
    assert classifier.tasks == {"first": ["no", "yes"], "second": ["=é no", "=é yes"]}
    assert classifier.predict("first", TEXTS) == before

    asked = tmp_path / "asked.csv"
    asked.write_text(f"text,aspect\nthe cat,{TEXTS[0]}\n,x\nthe cat,{TEXTS[1]}\n")
    code, printed, errors = cli("tasks", "predict", folder, "second", asked, "--batch-size", 2)
    lines = [json.loads(line) for line in printed.splitlines()]
    assert (code, [line["label"] for line in lines], "line 3" in errors) == (
        0,
        ["=é yes", None, "=é no"],
        True,
    )
    assert sum(lines[0]["probabilities"].values()) == pytest.approx(1)
    assert cli("report", folder)[0] == 0


def test_a_roberta_without_a_pooler_keeps_its_digest_and_reloads_after_growing(tmp_path):
    (weights,) = tiny.encoder(tmp_path / "roberta", "roberta").glob("*.safetensors")
    save_file({key: one.clone() for key, one in load_file(weights).items() if "pooler" not in key}, weights)
    assert len({ModelSource(load_encoder(str(weights.parent))[0]).digest for _ in range(2)}) == 1
    out, answers = tmp_path / "model", []
    options = {"model": weights.parent, "method": "ctr-strict", "epochs": 1, "lr": 1e-2, "max_length": 24}
    config = {"width": 20, "methods": {"ctr-strict": {"share": 0.6, "mask_rate": 0}}}
    for number in range(2):
        result = keeptune.tasks.add(out, f"t{number}", tiny.task(number), config=config, **options)
        answers.append(keeptune.tasks.TaskClassifier(out).predict("t0", [*TEXTS, ("a", "pair")]))
    assert (result.design.width, answers[0]) == (32, answers[1])
    with pytest.raises(keeptune.InputError, match="begun with width 20"):
        keeptune.tasks.add(out, "t2", tiny.task(2), config={"width": 32})


@pytest.mark.parametrize("where", ["training", "saving"])
def test_a_failed_add_leaves_the_model_as_it_was(folder, monkeypatch, where):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def half_written(_, path, *__):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    before = contents()
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, keeptune.RunError)):
        if where == "saving":
            patch.setattr(serving, "save_file", half_written)
        keeptune.tasks.add(
            folder, "second", tiny.task(1), **QUICK | {"lr": 1e30 if where == "training" else 0.01}
        )
    assert contents() == before


def test_bad_requests_name_their_cure(folder, tmp_path, base, bert):
    rows, no_gate = tiny.task(1), {"routing": "none", "gate": False}
    for name, file, options, cure in [
        ("first", rows, {}, "already has a task first"),
        ("new", rows, {"method": "hat"}, "begun with --method ctr-strict"),
        ("new", rows, {"max_length": 30}, "begun with --max-length 24"),
        ("new", rows, {"config": {"methods": {"ctr-strict": {"share": 0.5}}}}, "begun with"),
        ("new", rows[::2], {}, "one label only"),
        ("new", [{"text": "a"}], {}, "have no label"),
    ]:
        with pytest.raises(keeptune.InputError, match=cure):
            keeptune.tasks.add(folder, name, file, **options)
    for options, cure in (
        ({"model": base}, "no place for plug-ins"),
        ({"model": bert, "method": "joint"}, "tasks run"),
        ({"method": "naive@full", "config": {"width": 9}}, "has none"),
        ({"method": "ctr-strict", "config": {"methods": {"ctr-strict": no_gate}}}, "has a gate"),
        ({"config": {"methods": {"ctr": {"masks": False, "share": 0.5}}}}, "which are off"),
        ({"config": {"methods": {"ctr": {"routing": "mesured"}}}}, "measured, transfer, dynamic, none"),
        ({"config": {"methods": {"ctr": {"routing": "measured", "share": 0.5}}}}, "share"),
    ):
        with pytest.raises(keeptune.InputError, match=cure):
            keeptune.tasks.add(tmp_path / "new", "new", rows, **options)
    with pytest.raises(keeptune.InputError, match="It has: first"):
        keeptune.tasks.TaskClassifier(folder).predict("other", TEXTS)
    for odd in float("nan"), ("a", "b", "c"):
        with pytest.raises(keeptune.InputError, match=r"texts\[1\]"):
            keeptune.tasks.TaskClassifier(folder).predict("first", ["a", odd])
    (folder / "tasks.safetensors").write_bytes((folder / "tasks.safetensors").read_bytes()[:-9])
    with pytest.raises(keeptune.InputError, match="damaged"):
        keeptune.tasks.TaskClassifier(folder)


def test_the_figures_by_worked_numbers():
    found = figures([[0.8, None, None], [0.9, 0.7, None], [0.6, 0.8, 0.7]], alone=[0.5, 0.6, 0.4])
    assert found == pytest.approx(
        {"final": 0.7, "learned": 2.2 / 3, "forgetting": 0.1, "backward": -0.05, "forward": 0.2}
    )
    assert figures([[0.8]]) == {
        "final": 0.8,
        "learned": 0.8,
        "forgetting": None,
        "backward": None,
        "forward": None,
    }
    assert figures([[None, None], [0.5, 0.7]])["forgetting"] is None
    truth, guesses = list("aaabbc"), list("abadba")
    assert score_of(truth, guesses).macro_f1 == pytest.approx(f1_score(truth, guesses, average="macro"))


def test_a_run_fills_the_matrix_and_grows_without_repeating(tmp_path, bert, dropout, monkeypatch, cli):
    for number in range(2):
        (place := tmp_path / "own" / f"t{number}").mkdir(parents=True)
        for split, seed in ("train", 0), ("test", 1):
            tiny.write_rows(place / f"{split}.jsonl", tiny.task(number, 12, seed))
    options = {"model": bert, "max_length": 24, "config": {"language_model": str(dropout)}} | QUICK
    first = keeptune.tasks.run(
        tmp_path / "own", tmp_path / "out", method=["ctr-strict", "joint", "lamol"], **options
    )
    strict, joint, written = first.runs
    assert strict.accuracy[0] == [strict.accuracy[1][0], None]
    assert (joint.accuracy[0], None in joint.accuracy[1] + written.macro_f1[1]) == ([None, None], False)
    assert (first.standings[0].macro_f1.forgetting.value, first.standings[0].macro_f1.forward) == (0, None)

    learned, learn = [], TaskTrainer.learn
    monkeypatch.setattr(TaskTrainer, "learn", lambda *given: learned.append(1) or learn(*given))
    grown = keeptune.tasks.run(
        tmp_path / "own", tmp_path / "out", method=["ctr-strict", "separate", "separate@adapter"], **options
    )
    assert (len(learned), len(grown.runs), strict in grown.runs) == (2, 4, True)
    assert grown.standings[2].macro_f1.forward is not None
    assert cli("report", tmp_path / "out")[0] == 0
    assert json.loads((tmp_path / "out" / "run.json").read_text())["requested"]["weight_decay"] == 0.01


def test_the_releases_comparison_opens_and_only_a_changed_method_is_repeated(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.FORMAT_1, tmp_path / "format-1"))
    written = json.loads(Path("tasks-run/run/result.json").read_text())
    assert keeptune.report("tasks-run/run").model_dump(mode="json", exclude_unset=True) == written
    for trainer in TaskTrainer, LamolTrainer:
        monkeypatch.delattr(trainer, "learn")
    methods = [one["method"] for one in written["runs"] if one["method"] != "merged"]
    config = {"language_model": "base", "width": 8}
    options = {"model": "tasks/encoder", "epochs": 1, "max_length": 24, "config": config}
    again = keeptune.tasks.run("tasks-run/data", "tasks-run/run", method=methods, **options)
    assert again.model_dump(mode="json", include={"runs", "sizes"}) == {
        "runs": sorted(written["runs"], key=lambda run: run["method"] != "merged"),
        "sizes": written["sizes"],
    }
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path / "format-1")
    changed = keeptune.tasks.run("tasks-run/data", "tasks-run/run", method="merged", **options)
    assert [one.training for one in changed.runs if one.method == "merged"] == [4]
    for table in {"ctr": {"routing": "measured"}}, {}:
        options["config"] = {"width": 8, "methods": table}
        changed = keeptune.tasks.run("tasks-run/data", "tasks-run/run", method="ctr", **options)
        assert [one.free for one in changed.runs if one.method == "ctr"] == [None]


def test_the_method_is_ctr_unless_a_table_of_settings_names_another(tmp_path, bert):
    options = {"model": bert, "epochs": 1, "max_length": 24}
    config = {"methods": {"merged": {"pull": 0.3}}}
    assert keeptune.tasks.add(tmp_path / "a", "t", tiny.task(0), config=config, **options).method == "merged"
    result = keeptune.tasks.add(tmp_path / "c", "t", tiny.task(0), **options)
    assert (result.method, result.settings["routing"], result.design.masks) == ("ctr", "measured", False)
    config = {"methods": {"ctr": {"masks": False}}}
    result = keeptune.tasks.add(tmp_path / "b", "t", tiny.task(0), config=config, **options)
    assert (result.method, result.design.width) == ("ctr", round(32 * 2000 / 768))


def test_no_order_comes_twice():
    assert in_orders(["a", "b"], 2) == [["a", "b"], ["b", "a"]]
    assert len(set(map(tuple, in_orders(list("abc"), 6)))) == 6
    with pytest.raises(keeptune.InputError, match="only 2"):
        in_orders(["a", "b"], 3)


def test_the_protocols_read_their_folders(tmp_path):
    for place in "dsc/a", "dsc/b", "20newsgroups":
        (tmp_path / place).mkdir(parents=True)
        for split in "train", "test":
            (tmp_path / place / f"{split}.jsonl").touch()

    def read(path):
        labels = "wxyz" if "20news" in str(path) else "pn"
        return [Labelled(f"{path.name} {row}", labels[row % len(labels)]) for row in range(40)]

    news, _ = open_tasks("20newsgroups", tmp_path, read, dev=False)
    assert sorted(label for task in news for label in task.labels) == list("wxyz")
    assert [len(task.labels) for task in news] == [2, 2]
    mixed, rows = open_tasks("mixed", tmp_path, read, dev=True)
    assert ([task.name for task in mixed], rows) == (["a", news[0].name, "b", news[1].name], 200)
    assert all(row.text.startswith("train") and row not in task.train for task in mixed for row in task.test)
