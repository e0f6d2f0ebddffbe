import inspect
import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
import tiny
from reporting import factory
from typer.main import get_command

import keeptune
from keeptune.cli import app
from keeptune.setup.output import function

pytestmark = pytest.mark.usefixtures("no_charts")
FLAGS = ["--steps", 2, "--batch-size", 4, "--max-length", 32, "--lr", 3e-3]
UNMEASURED = [*FLAGS, "--probe-tokens", 0]


def run_alone(*arguments, **environment):
    """What a new process prints, and the modules that it imports."""
    command = [sys.executable, "-X", "importtime", "-m", "keeptune", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=True)
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def commands(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        else:
            yield ".".join([*path, name]).replace("-", "_"), command


COMMANDS = dict(commands(get_command(app)))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_flags_are_its_functions_arguments(name):
    renamed = {"column": "columns", "no_text": "text"}
    flags = {
        renamed.get(flag.name, flag.name): flag
        for flag in COMMANDS[name].params
        if flag.name not in ("json", "weight")  # a weight goes with its file, inside the data
    }
    if name == "tune":  # these two are for keeptune.dry_run
        del flags["dry_run"], flags["gpu_memory"]
    arguments = dict(inspect.signature(function(name)).parameters)
    for python_only in ["tokenizer", *["model"] * (name == "demo")]:
        arguments.pop(python_only, None)
    assert flags.keys() == arguments.keys()
    for key, flag in flags.items():
        default = arguments[key].default
        if flag.required:
            continue
        assert default is not inspect.Parameter.empty, key
        if flag.name == "no_text":
            assert default in (None, True)
        elif flag.default not in (None, False):
            assert str(flag.default) == str(default), key


def test_help_imports_nothing_slow():
    _, imported = run_alone("--help")
    assert "keeptune.cli" in imported
    assert not imported & {"torch", "transformers", "numpy", "pydantic", "matplotlib"}


def test_tune_prints_json_alone_and_the_same_as_it_stores(cli, tmp_path, base, new_file, old_file):
    command = (
        "tune",
        base,
        new_file,
        "--out",
        tmp_path,
        "--eval-keep",
        old_file,
        *FLAGS,
        "--probe-tokens",
        100,
    )
    code, out, errors = cli(*command, "--json")
    result = json.loads(out)
    assert (code, result) == (0, json.loads((tmp_path / "result.json").read_text()))
    assert {"role", "items", "tokens", "loss_before", "loss_after", "change_interval"} <= result["probes"][
        "old"
    ].keys()
    assert "Method: anchor; full fine-tuning" in errors

    for again in command, ("report", tmp_path):
        code, out, _ = cli(*again)
        assert code == 0
        assert all(label in out for label in ("Learned", "Lost", "Next", "report.html"))


def test_a_budget_makes_check_a_gate(cli, base, forgetful, old_file):
    measuring = "--eval-keep", old_file, "--probe-tokens", 600
    code, out, _ = cli("check", base, forgetful, *measuring, "--budget", "2%", "--json")
    assert (code, json.loads(out)["budget"]["outcome"]) == (1, "over")
    assert cli("check", base, forgetful, *measuring)[0] == 0
    assert cli("check", base, base, *measuring, "--budget", "2%")[0] == 0


def test_a_config_file_is_read_and_flags_win(cli, tmp_path, base, new_file):
    config = tmp_path / "rare.toml"
    config.write_text("lr = 0.5\nweight_decay = 0.1\n[methods.anchor]\nstrength = 3\n")
    assert cli("tune", base, new_file, "--out", tmp_path / "run", "--config", config, *UNMEASURED)[0] == 0
    stored = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    assert (stored["lr"], stored["weight_decay"], stored["methods"]["anchor"]["strength"]) == (3e-3, 0.1, 3)

    config.write_text("lr = 0.5\nsteps = \n")
    code, _, errors = cli("tune", base, new_file, "--out", tmp_path / "other", "--config", config)
    assert code == 2
    assert "rare.toml" in errors and "line 2" in errors


def test_a_bad_value_of_a_flag_that_repeats_is_blamed_on_the_flag(tmp_path, base, new_file):
    with pytest.raises(keeptune.InputError, match="--log cannot be 'foo'"):
        keeptune.tune(base, new_file, tmp_path / "run", log=["foo"])


def test_a_plus_stacks_methods_as_repeating_the_flag_does(cli, tmp_path, base, new_file):
    quick = "--steps", 2, "--max-length", 32, "--probe-tokens", 0
    ways = {"plus": ["--method", "l2-sp+eaft"], "twice": ["--method", "l2-sp", "--method", "eaft"]}
    for name, flags in ways.items():
        assert cli("tune", base, new_file, "--out", tmp_path / name, *quick, *flags)[0] == 0
    assert tiny.same_weights(tmp_path / "plus", tmp_path / "twice")


def test_bad_input_exits_with_2_and_a_failed_run_with_3(cli, tmp_path, base, new_file):
    for arguments, expected, said in [
        ((base, tmp_path / "absent.jsonl"), 2, "absent.jsonl"),
        ((tmp_path / "no-model", new_file), 2, "No model at"),
        (("not a valid id", new_file), 2, "No model at"),
        ((tmp_path, new_file), 2, "no config.json"),
        ((base, new_file, "--column", "prompt"), 2, "ROLE=NAME"),
        ((base, new_file, *UNMEASURED, "--method", "plain", "--steps", 4, "--lr", 1e30), 3, "not finite"),
    ]:
        code, out, errors = cli("tune", *arguments, "--out", tmp_path / "run")
        assert (code, out) == (expected, "")
        assert said in errors and "Traceback" not in errors


def test_report_writes_a_copy_without_text(cli, tmp_path, forgetful):
    assert "INV-" in (forgetful / "report.html").read_text()
    assert cli("report", forgetful, "--no-text", "--out", tmp_path / "shared.html")[0] == 0
    assert "INV-" not in (tmp_path / "shared.html").read_text()


@pytest.fixture
def tickets(tmp_path):
    path = tmp_path / "tickets.csv"
    rows = [
        "Ticket,Reply",
        "[bold]Hi\x1b[2J,007",
        "Hi again,",
        f"{'word ' * 99},no",
        f"Long,{'word ' * 99}",
        "Café,NA",
        "Café,NA",
    ]
    path.write_text("\n".join(rows), encoding="utf-8")
    return path, "--column", "prompt=Ticket", "--column", "answer=Reply"


def test_data_shows_what_carries_loss_and_each_faulty_row(cli, tmp_path, chat, tickets):
    keep = tiny.write_rows(tmp_path / "keep.jsonl", [{"question": "Café", "answer": "NA"}])
    command = "data", *tickets, "--model", chat, "--max-length", 48, "--system", "S", "--eval-keep", keep
    preview = json.loads(cli(*command, "--json")[1])
    assert (preview["rows"], preview["duplicates"], preview["overlap"]) == (4, 1, {"keep": 2})
    assert [row["line"] for row in preview["skipped"]] == [3, 4]
    assert [row["line"] for row in preview["truncated"]] == [5]
    example = preview["examples"][2]
    assert (
        example["text"]
        == "<bos><|start|>system\nS<|end|>\n<|start|>user\nCafé<|end|>\n<|start|>assistant\nNA<|end|>\n"
    )
    assert example["trained"] == "NA<|end|>"

    out = cli(*command)[1]
    assert "[[007<|end|>]]" in out
    assert "[bold]Hi\\x1b[2J" in out
    assert "line 4: its prompt takes" in out


def test_data_needs_no_model_and_survives_an_ascii_terminal(cli, tickets):
    preview = json.loads(cli("data", *tickets, "--json")[1])
    assert (preview["rows"], preview["duplicates"], preview["examples"][3]["text"]) == (5, 1, "Café\nNA")
    path = tiny.write_rows(tickets[0].with_name("one.jsonl"), ["Café 東京"])
    printed, imported = run_alone("data", path, PYTHONIOENCODING="ascii")
    assert r"Caf\xe9" in printed
    assert not imported & {"torch", "transformers", "matplotlib"}


def test_every_prompt_and_answer_form_renders_the_same(cli, tmp_path, chat):
    forms = [
        {"prompt": "Why?", "completion": "So."},
        {"question": "Why?", "answer": "So."},
        {"instruction": "Why?", "input": "", "output": "So."},
        {"instruction": "Why?", "context": "", "response": "So."},
        {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]},
    ]
    paths = [tiny.write_rows(tmp_path / f"{index}.jsonl", [form]) for index, form in enumerate(forms)]
    examples = [json.loads(cli("data", path, "--model", chat, "--json")[1])["examples"] for path in paths]
    assert all(example == examples[0] for example in examples)
    assert examples[0][0]["trained"] == "So.<|end|>"


def test_nothing_left_to_learn_is_an_error(cli, tmp_path, base):
    path = tiny.write_rows(tmp_path / "long.jsonl", [{"prompt": "word " * 200, "completion": "yes"}])
    code, _, errors = cli("data", path, "--model", base, "--max-length", 32)
    assert code == 2
    assert "long.jsonl, line 1" in errors


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_installed_completion_completes_commands_and_flags(tmp_path):
    script = r"""
        keeptune --install-completion >&2 && source ~/.bashrc || exit
        completer=$(complete -p keeptune | sed -E 's/.* -F ([^ ]+) .*/\1/')
        for line in "$@"; do
            COMP_WORDS=(keeptune $line)
            COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            $completer keeptune
            echo "${COMPREPLY[@]}"
        done
    """
    done = subprocess.run(
        ["bash", "-c", script, "bash", "t", "facts m", "tune MODEL DATA --ev"],
        env={"HOME": str(tmp_path), "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.splitlines() == ["tune tasks", "meta-train", "--eval-learn --eval-keep"]


@pytest.mark.parametrize(
    ("line", "argument", "value"),
    [
        ("inspect a b --data rows", "data", "rows"),
        ("inspect a b --eval-learn rows", "data", "rows"),
        ("tasks add a b c --eval rows", "eval", "rows"),
        ("tasks add a b c --eval-learn rows", "eval", "rows"),
        ("examples rank a --out b --eval-learn rows", "eval", "rows"),
        ("examples prune a --out b --eval-learn rows", "eval", "rows"),
        ("check a b", "lm_eval", None),
        ("check a b --lm-eval x,y --lm-eval z", "lm_eval", "x,y,z"),
    ],
)
def test_each_spelling_of_a_flag_reaches_the_job(cli, monkeypatch, line, argument, value):
    given = {}

    def call(_, flags):
        given.update(flags)
        sys.exit()

    monkeypatch.setattr("keeptune.setup.output.call", call)
    assert cli(*line.split())[0] == 0
    assert given[argument] == value


def test_the_demo_prints_its_runs_side_by_side(cli, monkeypatch):
    results = {"plain": factory.result(0.3), "anchor": factory.result()}
    monkeypatch.setattr("keeptune.setup.output.call", lambda *_: results)
    code, out, _ = cli("demo")
    assert code == 0 and "plain and anchor, side by side" in out and "report.html" in out
    assert json.loads(cli("demo", "--json")[1]).keys() == results.keys()


def test_an_interrupted_prediction_exits_as_any_interrupted_run(cli, monkeypatch):
    def predict(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("keeptune.tasks.predict", predict)
    code, _, errors = cli("tasks", "predict", "desk", "topic", "new.csv")
    assert code == 3 and "Interrupted" in errors
