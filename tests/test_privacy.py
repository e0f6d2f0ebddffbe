"""What a run folder gives away to whoever it is uploaded to."""

import json
import re
import shutil

import pyarrow.parquet as pq
import pytest
import tiny
from stopping import interrupted

import keeptune
from keeptune import InputError

pytestmark = pytest.mark.usefixtures("no_charts")
FLAGS = ["--steps=2", "--batch-size=4", "--max-length=64", "--lr=1e-3", "--probe-tokens=200"]
SYSTEM = "okapi"


@pytest.fixture
def vault(tmp_path, chat):
    """Every name in it is one that must not get out."""
    folder = tmp_path / "vault"
    shutil.copytree(chat, folder / "start")
    rows = [{"prompt": f"zebra {number}", "completion": "quagga"} for number in range(40)]
    tiny.write_rows(folder / "merger.jsonl", [*rows, {"prompt": "no answer"}])
    tiny.write_rows(folder / "payroll.jsonl", tiny.sentences(20))
    tiny.write_rows(folder / "minutes.jsonl", tiny.sentences(20, seed=5))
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
    given = [
        "--anchor-data",
        vault / "minutes.jsonl",
        "--eval-keep",
        vault / "payroll.jsonl",
        "--system",
        SYSTEM,
    ]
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


def test_a_run_goes_on_though_its_old_texts_path_is_not_stored(monkeypatch, capsys, vault, base, new_file):
    options = tiny.QUICK | {"anchor_data": vault / "minutes.jsonl", "probe_tokens": 0, "checkpoint_every": 1}
    interrupted(monkeypatch, lambda: keeptune.tune(base, new_file, vault / "run", **options))
    assert "checkpoint at step 1" in capsys.readouterr().err
    manifest = vault / "run" / "run.json"
    assert "vault" not in manifest.read_text()
    # As release 0.1 stored it.
    manifest.write_text(manifest.read_text().replace("minutes.jsonl", str(vault / "minutes.jsonl")))
    assert keeptune.tune(base, new_file, vault / "run", **options).training.steps == 4
