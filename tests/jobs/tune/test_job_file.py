"""A job as one file, the file that each run writes, and the usual controls of training."""

import json
import math
import shutil
import tomllib

import pytest
import tiny
from stopping import stop_at_checkpoint
from transformers import AutoTokenizer

import keeptune
from keeptune import InputError
from keeptune.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_charts")
PLAIN = {"method": "plain", "steps": 2, "batch_size": 4, "lr": 3e-3, "probe_tokens": 0}
ROWS = [{"prompt": f"q{row}", "completion": "yes"} for row in range(12)]
TEMPLATE = "{% for m in messages %}{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}" + (
    "{% if add_generation_prompt %}assistant>{% endif %}"
)


def test_one_file_is_a_job_and_the_runs_own_repeats_it_from_anywhere(cli, tmp_path, monkeypatch, base):
    (vault := tmp_path / "vault").mkdir()
    shutil.copytree(base, vault / "start")
    for name, seed in ("a", 0), ("b", 1), ("old", 2), ("faq", 3):
        tiny.write_rows(vault / f"{name}.jsonl", tiny.sentences(12, seed))
    (tmp_path / "my.toml").write_text(
        'model = "vault/start"\ndata = { "vault/a.jsonl" = 2, "vault/b.jsonl" = 1 }\nout = "vault/first"\n'
        'eval_keep = { help = "vault/faq.jsonl" }\nanchor_data = "vault/old.jsonl"\nseed = 3\nsteps = 9\n'
        'encoding = "vault/a.jsonl=latin-1"\nprobe_tokens = 40\nlr = 1e-3\n'
        "[methods.anchor]\nmin_tokens = 32\n"
    )
    monkeypatch.chdir(tmp_path)
    code, printed, errors = cli("tune", "--config", "my.toml", "--steps", 2)
    assert code == 0 and "vault/first/report.html" in printed, errors
    first = RunFolder(vault / "first")
    assert "help" in first.result().probes and first.result().training.steps == 2
    assert "vault" not in first.job.read_text()

    monkeypatch.chdir(base)
    assert keeptune.tune(config=first.job) == first.result()
    again = keeptune.tune(out=tmp_path / "again", config=first.job)
    assert tiny.same_weights(first.path, tmp_path / "again") and again.probes == first.result().probes

    # Somebody else has the same files, and another cache.
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "theirs"))
    with pytest.raises(InputError, match=r"\./a\.jsonl"):
        keeptune.tune(config=first.job)
    monkeypatch.chdir(vault)
    assert keeptune.tune(config=first.job) == first.result()


def test_the_file_resumes_a_run_and_asks_for_what_it_cannot_hold(tmp_path, monkeypatch, base):
    run, options = RunFolder(tmp_path / "run"), PLAIN | {"system": "okapi", "text": False}
    stop_at_checkpoint(
        monkeypatch, lambda: keeptune.tune(base, ROWS, run.path, checkpoint_every=1, **options)
    )
    job = tomllib.loads(run.job.read_text())
    assert (job["lora"], job["max_length"]) == (0, 256) and "okapi" not in run.job.read_text()
    with pytest.raises(InputError, match=r"data in .*job.toml was a Python object"):
        keeptune.tune(config=run.job)
    with pytest.raises(InputError, match="Give --system"):
        keeptune.tune(data=ROWS, config=run.job)
    with pytest.raises(InputError, match="max_length was not set, now 64"):
        keeptune.tune(data=ROWS, system="okapi", max_length=64, config=run.job)
    assert keeptune.tune(data=ROWS, system="okapi", config=run.job).training.steps == 2


@pytest.mark.parametrize(
    ("text", "command", "said"),
    [
        ('data = "x"\nout = "y"', "tune", "MODEL is missing"),
        ("data = 3", "tune", "data in my.toml cannot be 3"),
        ('data = "x"', "tune --weight x=2", "--weight needs DATA"),
        ("learning_rate = 1", "tune a b --out c", "Unknown key learning_rate in my.toml. Did you mean lr?"),
        ('target_modules = ["x"]', "tune a b --out c", "Did you mean lora_target_modules?"),
        ("lora_alpha = 8", "tune a b --out c --lora 0", "need LoRA"),
        ('model = "x"', "data rows.csv", "Only `keeptune tune` reads model"),
    ],
)
def test_a_faulty_file_is_explained(cli, tmp_path, monkeypatch, text, command, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.toml").write_text(text)
    code, _, errors = cli(*command.split(), "--config", "my.toml")
    assert code == 2 and said in " ".join(errors.split())


def test_loras_settings_reach_peft_and_ask_for_lora(tmp_path, base):
    options = {"lora_alpha": 5, "lora_dropout": 0.1, "lora_target_modules": "q_proj, v_proj"}
    keeptune.tune(base, ROWS, tmp_path / "run", adapter=True, **PLAIN, **options)
    saved = json.loads((tmp_path / "run" / "model" / "adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"], saved["lora_dropout"]) == (16, 5, 0.1)
    assert sorted(saved["target_modules"]) == ["q_proj", "v_proj"]

    keeptune.tune(base, ROWS, tmp_path / "merged", **PLAIN | options | {"method": "anchor"})
    before, after = tiny.load_file(base / "model.safetensors"), tiny.weights(tmp_path / "merged")
    assert {name.split(".")[-2] for name in before if not before[name].equal(after[name])} == {
        "q_proj",
        "v_proj",
    }
    with pytest.raises(InputError, match=r"cannot adapt 'vproj' here\. Choose from q_proj, k_proj"):
        keeptune.tune(base, ROWS, tmp_path / "typo", lora_target_modules=["q_proj", "vproj"], **PLAIN)


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("constant", [1, 1, 1, 1]),
        ("cosine", [1, 1, *((1 + math.cos(math.pi * at / 3)) / 2 for at in (1, 2))]),
    ],
)
def test_the_schedule(tmp_path, base, name, shares):
    keeptune.tune(base, ROWS, tmp_path, lr_scheduler=name, **PLAIN | {"steps": 4})
    assert [step.lr / 3e-3 for step in RunFolder(tmp_path).run_data().log] == pytest.approx(shares)


def test_early_stopping_can_be_asked_for_or_declined(cli, tmp_path, base):
    rows = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"q{row}", "completion": "a"} for row in range(80)]
    )
    # At this rate the loss is flat from the start.
    flags = "tune", base, rows, "--method=plain", "--lr=1e-9", "--batch-size=20", "--probe-tokens=0", "--json"

    def epochs(name, *more):
        return json.loads(cli(*flags, "--out", tmp_path / name, *more)[1])["training"]["epochs"]

    assert epochs("asked", "--epochs=9", "--early-stopping") == 1.5
    assert epochs("declined", "--no-early-stopping") == 3
    code, _, errors = cli(*flags, "--out", tmp_path / "short", "--epochs=1", "--early-stopping")
    assert code == 2 and "Raise --epochs" in " ".join(errors.split())


def test_a_chat_template_is_trained_with_saved_and_part_of_the_run(tmp_path, capsys, base):
    (file := tmp_path / "vault" / "own.jinja").parent.mkdir()
    file.write_text(TEMPLATE)
    preview = keeptune.data(ROWS, model=base, config={"chat_template": file})
    assert "user>q0" in preview.examples[0].text
    run = RunFolder(tmp_path / "run")
    keeptune.tune(base, ROWS, run.path, chat_template=file, **PLAIN)
    assert AutoTokenizer.from_pretrained(run.model).chat_template == TEMPLATE
    assert "vault" not in run.job.read_text() + (run.path / "run.json").read_text()
    assert "no special token" not in capsys.readouterr().err
    file.write_text(TEMPLATE.replace("{{ eos_token }}", "[DONE]"))
    keeptune.data(ROWS, model=base, config={"chat_template": file})
    assert "[DONE], which is no special token" in " ".join(capsys.readouterr().err.split())
    for text, said in [
        (TEMPLATE.replace(">", ":"), "the tokenizer has changed"),
        ("", "own.jinja is empty"),
        ("{% for", "own.jinja cannot render"),
    ]:
        file.write_text(text)
        with pytest.raises(InputError, match=said):
            keeptune.tune(data=ROWS, config=run.job)
