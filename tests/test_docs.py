"""The examples in the docs, run as written: on tiny stand-ins for their files, and for a few steps."""

import re
import shlex
import shutil
import tomllib
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer
from typer.main import get_command

import keeptune
from keeptune.cli import app
from keeptune.methods import find_method
from keeptune.setup.settings import TuneSettings, build

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = re.compile(r"HuggingFaceTB/[\w-]+|\bMODEL\b|\bBASE\b")
_MEASURING = "--probe-tokens 100 --max-length 32"
_TRAINING = f"{_MEASURING} --batch-size 8 --steps 2"
# Added to a command, where the example does not set them.
SMALL = {
    **dict.fromkeys(["tune", "repair"], _TRAINING),
    "sweep": f"{_TRAINING} --method plain",
    "check": _MEASURING,
    "inspect": _MEASURING,
    "study": "--dry-run",
    "facts meta-train": "--steps 1",
    "facts build": "--size 4 --validation-size 2 --config few.toml",
    "facts run": "--epochs 1",
    "tasks add": "--model encoder --epochs 1 --max-length 24",
    "tasks run": "--model encoder --epochs 1 --max-length 24",
    "examples rank": "--epochs 2",
    "examples alternate": "--epochs 2",
}
# These need a launcher or public data. Their flags are checked, and other tests run their like.
ONLY_PARSED = re.compile(r"-m keeptune|--lm-eval|run asc|facts periods")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "(?:console|bash|yaml)")).replace("\\\n", " ").splitlines()
    return [line for line in lines if re.search(r"(\$|-m|run:) keeptune ", line)]


def parsed(line):
    """The command's name, and all of its words."""
    words = shlex.split(
        re.split(r"(?:\$|-m|run:) keeptune ", line)[1].replace("$BASE", "BASE"), comments=True
    )
    command, path = get_command(app), []
    while hasattr(command, "commands"):
        path.append(words[len(path)])
        command = command.commands[path[-1]]
    command.make_context(path[-1], words[len(path) :])
    return " ".join(path), words


@pytest.fixture(scope="module")
def desk(tmp_path_factory, base, forgetful, new_file, old_file):
    """A folder with every file that the examples name."""
    desk = tmp_path_factory.mktemp("desk")
    for name in "new", "notes", "notes.test", "math", "tunes", "other":
        shutil.copy(new_file, desk / f"{name}.jsonl")
    tiny.write_rows(desk / "other.jsonl", tiny.sentences(100, seed=3))
    for name in "web", "chat":
        tiny.write_rows(desk / f"{name}.jsonl", tiny.sentences(2000))
    tiny.write_rows(desk / "tunes.jsonl", tiny.invoices(30_000))
    tickets = pd.DataFrame({"Ticket": [f"q{row}" for row in range(100)], "Reply": tiny.invoices(100)})
    tickets.assign(prompt=tickets.Ticket, completion=tickets.Reply).to_csv(desk / "tickets.csv", index=False)
    unseen = {"prompt": [f"r{row}" for row in range(12)], "completion": tiny.invoices(12, seed=4)}
    pd.DataFrame(unseen).to_csv(desk / "tickets_test.csv", index=False)
    shutil.copy(new_file, desk / "tickets.jsonl")
    (desk / "tests").mkdir()
    for place in desk, desk / "tests":
        pd.DataFrame({"text": tiny.sentences(30, seed=1)}).to_csv(place / "faq.csv", index=False)
    for name in "tuned-elsewhere", "my-adapter", "TUNED", "models/candidate":
        shutil.copytree(forgetful / "model", desk / name)
    shutil.copytree(forgetful, desk / "runs" / "music")
    facts = {
        "questions": tiny.facts(20),
        "quiz": tiny.facts(20),
        "pool": tiny.facts(40),
        "known": tiny.known_facts(),
    }
    for name, rows in facts.items():
        tiny.write_rows(desk / f"{name}.jsonl", rows)
    tiny.write_rows(desk / "handbook.jsonl", [row["document"] for row in tiny.facts(8)])
    (desk / "few.toml").write_text("scorer_size = 10")
    tiny.encoder(desk / "encoder")
    pixels, labels = np.random.default_rng(0).integers(0, 255, (40, 16, 16), np.uint8), np.arange(40) % 2
    np.savez(desk / "digits.npz", x_train=pixels, y_train=labels, x_test=pixels[:8] // 2, y_test=labels[:8])
    return desk


def lay_out(page, folder, forgetful):
    """What one page means by a name that others use too."""
    if page.stem == "inspect":
        shutil.copytree(forgetful, folder / "runs" / "notes")
    if page.stem == "facts":
        (folder / "teach.toml").write_text(blocks(page, "toml")[0])
    if page.stem == "tasks":
        for number, name in enumerate(["reviews", "tickets", "new"]):
            pd.DataFrame(tiny.task(number)).to_csv(folder / f"{name}.csv", index=False)
        for number in range(3):
            (home := folder / "my-tasks" / f"t{number}").mkdir(parents=True)
            for split in "train", "test":
                tiny.write_rows(home / f"{split}.jsonl", tiny.task(number, 8, seed=len(split)))


@pytest.fixture
def at_desk(desk, tmp_path, monkeypatch):
    shutil.copytree(desk, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.stem)
def test_commands_run(page, at_desk, tmp_path, cli, base, forgetful):
    lay_out(page, tmp_path, forgetful)
    for line in commands(page):
        name, words = parsed(line)
        if ONLY_PARSED.search(line):
            continue
        words = [MODELS.sub(str(base), word) for word in words]
        given = {*words, *(["--steps"] if "--epochs" in words else [])}
        for flag in re.findall(r"--\S+(?: [^-]\S*)?", SMALL.get(name, "")):
            words += flag.split() if flag.split()[0] not in given else []
        if name == "facts meta-train":  # the page shows two, each for an empty folder
            shutil.rmtree("runs/scorer", ignore_errors=True)
        code, _, errors = cli(*words)
        assert code in ((0, 1) if "--budget" in words else (0,)), (line, errors)
    for program in blocks(page, "python") if page.stem == "tasks" else ():
        exec(program, {"keeptune": keeptune})


def test_the_python_page_runs(at_desk, base, monkeypatch):
    use, method = blocks(ROOT / "docs" / "python.md", "python")
    names = {}
    exec(method, names)
    monkeypatch.setattr(keeptune, "DecayToStart", names["DecayToStart"], raising=False)
    entry = EntryPoint("decay-to-start", "keeptune:DecayToStart", "keeptune.methods")
    monkeypatch.setattr("keeptune.methods.entry_points", EntryPoints([entry]).select)
    keeptune.tune(
        base, "notes.jsonl", "runs/own", method="decay-to-start", **tiny.QUICK | {"probe_tokens": 0}
    )
    assert pd.read_parquet("runs/own/log.parquet")["extra"].str.contains("decay-to-start").all()
    exec(MODELS.sub(str(base), use).replace("steps=40", "steps=1, lr=1e-6"), names)
    assert names["gate"].probes


@pytest.mark.parametrize(("place", "name"), [(0, "run"), (1, "watch")])
def test_the_trainer_examples_run(at_desk, base, place, name):
    shutil.copy("notes.jsonl", "held_out.jsonl")
    train, held_out = (Dataset.from_dict({"text": tiny.invoices(8, seed)}) for seed in range(2))
    model, args = str(base), SFTConfig("out", max_steps=1, use_cpu=True, bf16=False, report_to=[])
    names = {"keeptune": keeptune, "SFTTrainer": SFTTrainer, "model": model, "args": args}
    names |= {"train": train, "held_out": held_out, "trainer": SFTTrainer(model, args, train_dataset=train)}
    exec(blocks(ROOT / "docs" / "trainers.md", "python")[place], names)
    if name == "watch":
        names["trainer"].train()
    assert {probe.role for probe in names[name].result.probes.values()} == {"learn", "keep"}


def test_the_methods_page_settings_run(at_desk, cli, base):
    (settings,) = blocks(ROOT / "docs" / "methods.md", "toml")
    Path("methods.toml").write_text(settings)
    shutil.copy("web.jsonl", "old.jsonl")
    line = MODELS.sub(str(base), settings.splitlines()[0]).replace(" DATA ", " notes.jsonl ")
    code, _, errors = cli(*line.split()[2:], *SMALL["tune"].split())
    assert code == 0, errors


def test_the_tracker_example_runs():
    loader = [
        (torch.arange(4), torch.eye(2)[[0, 0, 1, 1]], torch.tensor(labels))
        for labels in ([0, 0, 1, 1], [1, 0, 1, 1])
    ]
    names = {"keeptune": keeptune, "dataset": range(4), "loader": loader, "model": lambda images: images}
    exec(blocks(ROOT / "docs" / "examples.md", "python")[0], names)
    assert names["tracker"].scores()["forgetting_events"].tolist() == [1, 0, 0, 0]


def test_the_plan_and_the_settings_are_accepted_and_show_the_defaults(at_desk, base):
    plan = tomllib.loads(MODELS.sub(str(base), blocks(ROOT / "docs" / "study.md", "toml")[0]))
    assert len(keeptune.study(plan, dry_run=True).arms) == 4
    settings = build(TuneSettings, tomllib.loads(blocks(ROOT / "docs" / "tune.md", "toml")[0]), {})
    defaults = {name: value for name, value in find_method("anchor").Settings() if value is not None}
    assert settings.methods["anchor"] == defaults


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if section:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
            assert section in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
