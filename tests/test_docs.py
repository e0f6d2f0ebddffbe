"""The docs' examples, run as written: on tiny stand-ins for their models and files, and for a few steps."""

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
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from typer.main import get_command

import keeptune
from keeptune.cli import app
from keeptune.methods import find_method, method_names
from keeptune.setup.settings import TuneSettings, build

pytestmark = pytest.mark.usefixtures("no_charts")

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
README, TUTORIAL = ROOT / "README.md", DOCS / "tutorial.md"
MANUAL = sorted(DOCS.glob("*.md"))
COMMAND_LINE = get_command(app)
MODELS = re.compile(r"HuggingFaceTB/[\w-]+|\bMODEL\b|\bBASE\b")
LAUNCHER = re.compile(r"(?:\$|-m|run:|#) keeptune ")
_MEASURING = "--probe-tokens 40 --max-length 32"
_TRAINING = f"{_MEASURING} --batch-size 4 --steps 1 --lr 1e-3"
# Added to a command, where the example does not set them.
SMALL = {
    **dict.fromkeys(["tune", "repair"], _TRAINING),
    "sweep": f"{_TRAINING} --time 1s",
    "check": _MEASURING,
    "chat": "--max-new-tokens 4",
    "inspect": _MEASURING,
    "study": "--dry-run",
    "facts teach": "--steps 1 --probe-tokens 40",
    "facts meta-train": "--steps 1",
    "facts build": "--size 4 --validation-size 2 --config few.toml",
    "facts run": "--epochs 1",
    "tasks add": "--model encoder --epochs 1 --max-length 24",
    "tasks run": "--model encoder --epochs 1 --max-length 24",
    "examples rank": "--epochs 2",
    "examples alternate": "--epochs 1 --turns 2",
}
# These need a launcher, public data, a server or the hub. Their flags are checked, and other tests run
# commands like them.
ONLY_PARSED = re.compile(
    r"-m keeptune|--lm-eval|run asc|facts periods|plan\.toml|--served|--to gguf|keeptune push"
)


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "(?:console|bash|yaml|toml)")).replace("\\\n", " ").splitlines()
    return [line for line in lines if LAUNCHER.search(line)]


def parsed(line):
    """The command's name, and all of its words."""
    words = shlex.split(LAUNCHER.split(line)[1].replace("$BASE", "BASE"), comments=True)
    command, path = COMMAND_LINE, []
    while hasattr(command, "commands"):
        path.append(words[len(path)])
        command = command.commands[path[-1]]
    command.make_context(path[-1], words[len(path) :])
    return " ".join(path), words


def run_commands(page, cli, model, small=SMALL):
    for line in commands(page):
        name, words = parsed(line)
        if ONLY_PARSED.search(line):
            continue
        words = [MODELS.sub(str(model), word) for word in words]
        given = {*words, *(["--steps"] if "--epochs" in words else [])}
        for flag in re.findall(r"--\S+(?: [^-]\S*)?", small.get(name, "")):
            words += flag.split() if flag.split()[0] not in given else []
        code, _, errors = cli(*words)
        assert code in ((0, 1) if "--budget" in words else (0,)), (line, errors)


@pytest.fixture(scope="module")
def example_files(tmp_path_factory, forgetful):
    """A folder with every file that the examples name."""
    folder = tmp_path_factory.mktemp("examples")
    rows = {
        **dict.fromkeys(["new", "notes", "math", "held_out"], tiny.invoices(30)),
        **dict.fromkeys(["other", "old"], tiny.sentences(30, seed=3)),
        **dict.fromkeys(["web", "chat"], tiny.sentences(2000)),
        **dict.fromkeys(["questions", "quiz"], tiny.facts(12)),
        "tunes": tiny.invoices(12_000),
        "pool": tiny.facts(40),
        "known": tiny.known_facts(),
        "handbook": [row["document"] for row in tiny.facts(4)],
    }
    for name, content in rows.items():
        tiny.write_rows(folder / f"{name}.jsonl", content)
    tickets = pd.DataFrame({"Ticket": [f"q{row}" for row in range(10)], "Reply": tiny.invoices(10)})
    tickets = tickets.assign(prompt=tickets.Ticket, completion=tickets.Reply)
    tickets.to_csv(folder / "tickets.csv", index=False)
    pairs = [{"prompt": f"q{row}", "chosen": "Yes.", "rejected": "No."} for row in range(12)]
    tiny.write_rows(folder / "pairs.jsonl", pairs)
    (folder / "tests").mkdir()
    for place in folder, folder / "tests":
        pd.DataFrame({"text": tiny.sentences(30, seed=1)}).to_csv(place / "faq.csv", index=False)
    for name in "tuned-elsewhere", "my-adapter", "TUNED", "models/candidate":
        shutil.copytree(forgetful / "model", folder / name)
    for name in "music", "tickets":
        shutil.copytree(forgetful, folder / "runs" / name)
    (folder / "handbook").mkdir()
    (folder / "handbook" / "quill.md").write_text("# Quill\n\nQuill costs 41.")
    (folder / "teach.toml").write_text(blocks(DOCS / "facts.md", "toml")[0])
    (folder / "methods.toml").write_text(blocks(DOCS / "methods.md", "toml")[0])
    (folder / "few.toml").write_text("scorer_size = 10")
    pixels, labels = np.random.default_rng(0).integers(0, 255, (40, 16, 16), np.uint8), np.arange(40) % 2
    np.savez(folder / "digits.npz", x_train=pixels, y_train=labels, x_test=pixels[:8] // 2, y_test=labels[:8])
    return folder


@pytest.fixture
def among_files(example_files, tmp_path, monkeypatch):
    shutil.copytree(example_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [page for page in MANUAL if commands(page) and page.stem not in ("tutorial", "tasks", "benchmarks")],
    ids=lambda page: page.stem,
)
def test_commands_run(page, among_files, cli, base):
    Path("job.toml").write_text(MODELS.sub(str(base), blocks(DOCS / "tune.md", "toml")[1]))
    run_commands(page, cli, base)


def test_the_tutorial_runs(among_files, cli, chat):
    shutil.copytree(DOCS, "docs")
    shutil.rmtree("runs/tickets")
    # The tiny tokenizer needs about a token for each character of a ticket.
    small = {name: flags.replace("--max-length 32", "--max-length 160") for name, flags in SMALL.items()}
    run_commands(TUTORIAL, cli, chat, small)
    result = keeptune.report("runs/check")
    assert result.task.metric == "exact" and result.behaviour and "faq" in result.probes
    names = {}
    exec(blocks(TUTORIAL, "python")[0], names)
    assert names["chat"][0]["generated_text"][-1]["role"] == "assistant"


def test_the_readme_shows_the_tutorials_file_and_command():
    assert commands(README) and set(commands(README)) <= set(commands(TUTORIAL))
    assert "\n".join(text_of(DOCS / "tickets.csv").splitlines()[:3]) in text_of(README)


def test_the_benchmarks_commands_parse():
    assert all(parsed(line)[0] for line in commands(DOCS / "benchmarks.md"))


def test_the_tasks_page_runs(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    tiny.encoder(Path("encoder"))
    for number, name in enumerate(["reviews", "tickets", "new"]):
        pd.DataFrame(tiny.task(number)).to_csv(f"{name}.csv", index=False)
    for number in range(2):
        (home := Path("my-tasks", f"t{number}")).mkdir(parents=True)
        for split in "train", "test":
            tiny.write_rows(home / f"{split}.jsonl", tiny.task(number, 8, seed=len(split)))
    run_commands(DOCS / "tasks.md", cli, "encoder")
    names = {"keeptune": keeptune}
    exec(blocks(DOCS / "tasks.md", "python")[0], names)
    assert names["classifier"].predict("topic", ["QQQQ"])[0].label in ("yes", "no")


def test_the_python_example_runs(among_files, base):
    program, names = MODELS.sub(str(base), blocks(DOCS / "python.md", "python")[0]), {}
    program = program.replace("steps=40", "steps=1, lr=1e-6, probe_tokens=40")
    exec(program.replace('budget="2%"', 'budget="2%", probe_tokens=40'), names)
    assert names["gate"].probes


@pytest.mark.parametrize(("place", "name"), [(1, "run"), (2, "watch")])
def test_the_trainer_examples_run(among_files, base, place, name):
    train, held_out = (Dataset.from_dict({"text": tiny.invoices(8, seed)}) for seed in range(2))
    model, args = str(base), SFTConfig("out", max_steps=1, use_cpu=True, bf16=False, report_to=[])
    names = {"keeptune": keeptune, "SFTTrainer": SFTTrainer, "model": model, "args": args}
    names |= {"train": train, "held_out": held_out, "trainer": SFTTrainer(model, args, train_dataset=train)}
    program = blocks(DOCS / "python.md", "python")[place]
    exec(re.sub(r"eval_(keep|learn)=", r"probe_tokens=40, \g<0>", program), names)
    if name == "watch":
        names["trainer"].train()
    assert {probe.role for probe in names[name].result.probes.values()} == {"learn", "keep"}


def test_the_dpo_trainer_example_runs(among_files, base):
    pairs = Dataset.from_pandas(pd.read_json("pairs.jsonl", lines=True))
    args = DPOConfig("out", max_steps=1, use_cpu=True, bf16=False, report_to=[])
    names = {"keeptune": keeptune, "DPOTrainer": DPOTrainer, "model": str(base), "args": args}
    names |= {"train": pairs, "held_out": pairs}
    exec(
        blocks(DOCS / "preferences.md", "python")[0].replace("(trainer)", "(trainer, probe_tokens=40)"), names
    )
    assert names["run"].result.task.metric == "preference"


def test_the_example_method_trains(among_files, base, monkeypatch):
    names = {}
    exec(blocks(DOCS / "python.md", "python")[3], names)
    monkeypatch.setattr(keeptune, "DecayToStart", names["DecayToStart"], raising=False)
    entry = EntryPoint("decay-to-start", "keeptune:DecayToStart", "keeptune.methods")
    monkeypatch.setattr("keeptune.methods.entry_points", EntryPoints([entry]).select)
    keeptune.tune(base, "notes.jsonl", "runs/own", method="decay-to-start", steps=2, lr=1e-3, probe_tokens=0)
    assert pd.read_parquet("runs/own/log.parquet")["extra"].str.contains("decay-to-start").all()


def test_the_tracker_example_runs():
    loader = [
        (torch.arange(4), torch.eye(2)[[0, 0, 1, 1]], torch.tensor(labels))
        for labels in ([0, 0, 1, 1], [1, 0, 1, 1])
    ]
    names = {"keeptune": keeptune, "dataset": range(4), "loader": loader, "model": lambda images: images}
    exec(blocks(DOCS / "examples.md", "python")[0], names)
    assert names["tracker"].scores()["forgetting_events"].tolist() == [1, 0, 0, 0]


def test_the_example_plan_is_accepted(among_files, base):
    plan = tomllib.loads(MODELS.sub(str(base), blocks(DOCS / "study.md", "toml")[0]))
    assert len(keeptune.study(plan, dry_run=True).arms) == 4


def test_the_config_shows_the_anchors_defaults():
    settings = build(TuneSettings, tomllib.loads(blocks(DOCS / "tune.md", "toml")[0]), {})
    defaults = {name: value for name, value in find_method("anchor").Settings() if value is not None}
    assert settings.methods["anchor"] == defaults


@pytest.mark.parametrize("name", method_names())
def test_the_table_of_methods_has_the_defaults(name):
    settings = re.search(rf"^\| `{name}` \|[^|]*\|([^|]*)\|", text_of(DOCS / "methods.md"), re.M)[1]
    shown = {key: float(value) for key, value in re.findall(r"`(\w+)` ([\d.]+)", settings)}
    assert shown.items() <= dict(find_method(name).Settings()).items()


def flags_of(command):
    own = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    return own.union(*map(flags_of, getattr(command, "commands", {}).values()))


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.stem)
def test_flags_in_the_text_exist(page):
    of_other_tools = {"--help", "--only", "--one-row"}
    assert set(re.findall(r"`(--[\w-]+)", text_of(page))) <= flags_of(COMMAND_LINE) | of_other_tools


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        if section:
            prose = re.sub(r"^```.*?^```", "", text_of(file), flags=re.M | re.S)
            headings = re.findall(r"^#+ (.*)", prose, re.M)
            assert section in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
