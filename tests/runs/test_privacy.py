"""What a run folder gives away to whoever it is uploaded to."""

import json
import re
import shlex
import shutil

import pyarrow.parquet as pq
import pytest
import tiny
from peft import LoraConfig, get_peft_model
from stopping import interrupted
from transformers import AutoModelForCausalLM

import keeptune
from keeptune import InputError
from keeptune.jobs.sweep.plan import plan_arms
from keeptune.measure.rules import builtin_cases

pytestmark = pytest.mark.usefixtures("no_charts")
FLAGS = ["--steps=2", "--batch-size=4", "--max-length=64", "--lr=1e-3", "--probe-tokens=200"]
SYSTEM = "okapi"


@pytest.fixture(autouse=True)
def _fewer_prompts(monkeypatch):
    monkeypatch.setattr("keeptune.measure.behaviour.builtin_cases", lambda: builtin_cases()[::40])


@pytest.fixture
def vault(tmp_path, chat):
    """Every name in it is one that must not get out."""
    folder = tmp_path / "vault"
    shutil.copytree(chat, folder / "start")
    rows = [{"prompt": f"zebra {number}", "completion": "quagga"} for number in range(40)]
    tiny.write_rows(folder / "merger.jsonl", [*rows, {"prompt": "no answer"}])
    tiny.write_rows(folder / "payroll.jsonl", tiny.sentences(20))
    tiny.write_rows(folder / "minutes.jsonl", tiny.sentences(20, seed=5))
    (tmp_path / "small.toml").write_text("[methods.anchor]\nmin_tokens = 32\n")
    return folder


def readable(folder):
    """Each file as text, with its tables unpacked and any lists of token ids decoded."""
    texts = {}
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        text = file.read_bytes().decode(errors="replace")
        if file.suffix == ".parquet":
            rows = pq.read_table(file).to_pylist()
            text = str([row | {"pieces": "".join(row.get("pieces") or [])} for row in rows])
        for ids in re.findall(r'"ids":\s*(\[[\d,\s]*\])', text):
            text += tiny.tokenizer().decode(json.loads(ids))
        texts[file.relative_to(folder).as_posix()] = text
    return texts


def holding(texts, pattern):
    return {name for name, text in texts.items() if re.search(pattern, text)}


def tuned(cli, vault, *flags):
    given = ["--anchor-data", vault / "minutes.jsonl", "--eval-keep", vault / "payroll.jsonl"]
    given += ["--system", SYSTEM, "--config", vault.parent / "small.toml"]
    code, printed, errors = cli(
        "tune", vault / "start", vault / "merger.jsonl", "--out", vault / "run", *given, *FLAGS, *flags
    )
    assert code == 0, errors
    return readable(vault / "run"), printed.splitlines()[-1], errors.splitlines()[-1]


def test_a_run_has_no_training_row_or_path_and_names_the_files_that_quote(cli, vault):
    texts, last, _ = tuned(cli, vault, "--adapter", "--lora=2")
    assert not holding(texts, "vault|" + re.escape(str(vault.parent)))
    quoted = set(re.findall(r"zebra (\d+)", "".join(texts.values())))
    held_out = pq.read_table(vault / "run" / "scores.parquet", filters=[("probe", "=", "held-out")])
    assert quoted == {str(line - 1) for line in held_out["line"].to_pylist()}
    quoting = holding(texts, f"zebra|quagga|{SYSTEM}")
    assert "report.html" in quoting and "lessons.json" not in last
    assert all(name in last for name in quoting)
    assert not [name for name in holding(texts, "merger|payroll|minutes") if name.startswith("model/")]

    texts, _, last = tuned(cli, vault, "--adapter", "--lora=2", "--keep-rows", "--json")
    assert len(set(re.findall(r"zebra (\d+)", texts["lessons.json"]))) == 40
    assert "lessons.json" in last


def test_no_text_leaves_out_the_system_prompt_too(cli, vault):
    texts, last, _ = tuned(cli, vault, "--no-text")
    assert not holding(texts, f"zebra|quagga|{SYSTEM}|vault")
    assert "report.html" not in last
    code, _, errors = cli(
        "tune", vault / "start", vault / "merger.jsonl", "--out", vault / "run", "--no-text"
    )
    assert (code, "system was" in errors) == (2, True)
    with pytest.raises(InputError, match="leave out one of the two"):
        keeptune.tune(vault / "start", vault / "merger.jsonl", vault / "other", text=False, keep_rows=True)


def test_a_checks_folder_has_no_path(vault):
    options = {"eval_keep": vault / "merger.jsonl", "probe_tokens": 100, "config": {"behaviour": False}}
    result = keeptune.check(vault / "start", vault / "start", out=vault / "gate", **options)
    assert any("merger.jsonl, line 41" in warning for warning in result.warnings)
    assert not holding(readable(vault / "gate"), "vault")


@pytest.mark.parametrize(("command", "rows"), [("check", "eval_keep"), ("inspect", "data")])
def test_a_comparison_stores_no_path_of_an_adapters_base_or_an_encoding(vault, chat, command, rows):
    adapter = get_peft_model(AutoModelForCausalLM.from_pretrained(vault / "start"), LoraConfig(r=2))
    adapter.save_pretrained(vault / "adapter")
    file, job = vault / "merger.jsonl", getattr(keeptune, command)
    options = {rows: file, "encoding": f"{file}=latin-1", "probe_tokens": 100, "out": vault / "out"}
    options |= {"config": {"behaviour": False}} if command == "check" else {}
    result = job(chat, vault / "adapter", **options)
    assert any("names start as its base" in fault.message for fault in result.faults)
    assert not holding(readable(vault / "out"), "vault")
    assert job(chat, vault / "adapter", **options) == result
    # As release 0.1 stored it.
    manifest = vault / "out" / "run.json"
    manifest.write_text(manifest.read_text().replace("merger.jsonl=", f"{file}="))
    assert job(chat, vault / "adapter", **options) == result


@pytest.mark.parametrize("text", [True, False])
def test_a_sweep_stores_no_path_and_still_gives_its_command(monkeypatch, vault, text):
    monkeypatch.setattr("keeptune.jobs.sweep.run.plan_arms", lambda *given: plan_arms(*given)[1:2])
    given, old = (vault / "start", vault / "merger.jsonl", vault / "sweep"), vault / "minutes.jsonl"
    options = tiny.QUICK | {"eval_keep": vault / "payroll.jsonl", "config": {"behaviour": False}, "time": 1}
    options |= {"text": text, "system": SYSTEM, "max_length": 64, "steps": 2, "probe_tokens": 100}
    advice = keeptune.sweep(*given, method="anchor", anchor_data=old, **options).recommendation
    assert {str(given[0]), str(given[1]), str(old)} <= {*shlex.split(advice.command)}
    assert keeptune.report(vault / "sweep").recommendation == advice
    assert not holding(readable(vault / "sweep"), "vault")
    assert (SYSTEM in (vault / "sweep" / "run.json").read_text()) == text
    # A call that does not name the anchor resumes with its file.
    assert keeptune.sweep(*given, method="plain", **options).recommendation == advice
    assert not holding(readable(vault / "sweep"), "vault")


def test_studies_facts_and_tasks_store_no_path(vault):
    out, model, encoder = vault / "out", vault / "start", tiny.encoder(vault / "bert")
    plan = {
        "model": {"pretrained": str(model)},
        "data": {"a": {"source": str(tiny.write_rows(vault / "a.jsonl", tiny.sentences(200)))}},
        "stages": [{"name": "one", "data": [{"name": "a", "tokens": 200}], "lr": 1e-3}],
    }
    keeptune.study(plan | {"max_length": 16, "probe_tokens": 100, "inspect": False}, out / "study", seeds=1)
    (vault / "sets").mkdir()
    tiny.write_rows(vault / "sets" / "to_learn.jsonl", tiny.facts(10))
    tiny.write_rows(vault / "sets" / "not_to_forget.jsonl", tiny.known_facts()[:4])
    keeptune.facts.run(model, vault / "sets", out / "facts", method="plain", epochs=1, lr=1e-3)
    for name in "ab":
        (vault / "tasks" / name).mkdir(parents=True)
        file = tiny.write_rows(vault / "tasks" / name / "train.jsonl", tiny.task(0))
        shutil.copy(file, file.with_stem("test"))
        keeptune.tasks.add(out / "added", name, file, model=encoder, epochs=1)
    for _ in range(2):
        keeptune.tasks.run(vault / "tasks", out / "run", model=encoder, method="ctr", orders=1, epochs=1)
    assert not holding(readable(out), "vault")


def test_a_run_resumes_though_its_old_texts_path_is_not_stored(monkeypatch, capsys, vault, base, new_file):
    options = tiny.QUICK | {"anchor_data": vault / "minutes.jsonl", "probe_tokens": 0, "checkpoint_every": 1}
    options |= {"config": tiny.SMALL_ANCHOR}
    interrupted(monkeypatch, lambda: keeptune.tune(base, new_file, vault / "run", **options))
    assert "checkpoint at step 1" in capsys.readouterr().err
    manifest = vault / "run" / "run.json"
    assert "vault" not in manifest.read_text()
    # As release 0.1 stored it.
    manifest.write_text(manifest.read_text().replace("minutes.jsonl", str(vault / "minutes.jsonl")))
    assert keeptune.tune(base, new_file, vault / "run", **options).training.steps == 4
